//! What a VM has used, and what it has written to its console. A reader needs no hold on the VM.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, Weak};

use kindling_vmm::Usage;

use crate::machine::Berth;

pub struct Gauges {
    berth: Weak<Berth>,
    /// The CPU time that the VM took in its pool, which is no sandbox's.
    pooled_cpu_ms: AtomicU64,
    /// How much of the console has been read.
    console_offset: AtomicU64,
    /// Set when the VM fails, since its console ends with it.
    last_console: OnceLock<Vec<u8>>,
}

/// Whole lines of a console.
#[derive(Clone, Default)]
pub struct ConsoleText {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Gauges {
    pub fn new(berth: Weak<Berth>) -> Self {
        let (pooled_cpu_ms, console_offset, last_console) = Default::default();
        Self { berth, pooled_cpu_ms, console_offset, last_console }
    }

    /// The VM is not torn down while the result is held.
    pub fn berth(&self) -> Option<std::sync::Arc<Berth>> {
        self.berth.upgrade()
    }

    /// This blocks.
    pub fn note_pooled(&self) {
        let cpu_time = self.berth().map(|it| it.vm.cpu_time()).unwrap_or_default();
        self.pooled_cpu_ms.store(cpu_time.as_millis() as u64, Relaxed);
    }

    pub fn pooled_cpu_ms(&self) -> u64 {
        self.pooled_cpu_ms.load(Relaxed)
    }

    pub fn note_failure(&self) {
        let mut console = self.berth().map(|it| it.vm.console_after(0)).unwrap_or_default();
        console.push(b'\n');
        let _ = self.last_console.set(console);
    }

    /// Returns the usage, and the console's lines since the last call. This blocks.
    pub fn read(&self, berth: Option<&Berth>) -> (Option<Usage>, ConsoleText) {
        let offset = self.console_offset.load(Relaxed);
        let mut bytes = match (self.last_console.get(), berth) {
            (Some(all), _) => all.get(offset as usize..).unwrap_or_default().into(),
            (None, berth) => berth.map(|it| it.vm.console_after(offset)).unwrap_or_default(),
        };
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
        self.console_offset.store(offset + bytes.len() as u64, Relaxed);
        (berth.map(|it| it.vm.usage()), ConsoleText { offset, bytes })
    }
}
