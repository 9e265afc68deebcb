//! What the tests share.

mod daemon;
pub mod engines;
pub mod fleet;
pub mod host;
pub mod internet;
pub mod program;
pub mod scan;
pub mod volume;

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};

pub use daemon::Daemon;
use kindling_client::model::{Event, Exit};
use kindling_client::{Error, Events};

pub const DEADLINE: Duration = Duration::from_secs(180);

/// Settings for a daemon whose only VMs are its sandboxes.
pub const BARE: &str = "berths = 0\npools.base = 0\n";

pub fn setting(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run these through `make test`"))
}

/// For a test that cannot run there. It says so, and why.
pub fn is_in_the_rig(why_not: &str) -> bool {
    let is_in_the_rig = setting("KINDLING_TEST_BROWSERS").is_empty();
    if is_in_the_rig {
        // Not through `eprintln`, which the test harness would hide.
        let note = format!("NOT RUN in the rig, as {why_not}; the QEMU suite runs it... ");
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    is_in_the_rig
}

/// How often to repeat something: a quarter as often in a brief run, which says so.
pub fn repeats(full: usize) -> usize {
    if std::env::var_os("KINDLING_TEST_BRIEF").is_none_or(|it| it.is_empty()) {
        return full;
    }
    let count = full.div_ceil(4);
    let note = format!("BRIEF: {count} in place of {full}, which the QEMU suite does... ");
    std::io::stderr().write_all(note.as_bytes()).unwrap();
    count
}

/// Waits until `probe` gives `expected`.
#[track_caller]
pub fn eventually<T: PartialEq + Debug>(
    expected: T,
    probe: impl AsyncFnMut() -> T,
) -> impl Future<Output = ()> {
    eventually_within(DEADLINE, expected, probe)
}

#[track_caller]
pub fn eventually_within<T: PartialEq + Debug>(
    deadline: Duration,
    expected: T,
    mut probe: impl AsyncFnMut() -> T,
) -> impl Future<Output = ()> {
    let (began, caller) = (Instant::now(), std::panic::Location::caller());
    async move {
        loop {
            let found = probe().await;
            if found == expected {
                return;
            }
            assert!(began.elapsed() < deadline, "{caller}: still {found:?}, not {expected:?}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Error>, status: u16, words: &str) {
    match result {
        Err(Error::Refused { status: found, problem }) => {
            assert!(found == status && problem.message.contains(words), "{found}: {problem:?}");
        }
        Err(error) => panic!("not a refusal: {error:?}"),
        Ok(_) => panic!("not refused"),
    }
}

/// Reads a stream to its end, and returns stdout, stderr and the exit.
pub async fn drain(events: &mut Events) -> Result<(Vec<u8>, Vec<u8>, Exit), Error> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        match events.next().await?.expect("an exit comes before the end") {
            Event::Start(_) => {}
            Event::Lost(lost) => panic!("{lost:?}"),
            Event::Stdout(bytes) => stdout.extend(bytes),
            Event::Stderr(bytes) => stderr.extend(bytes),
            Event::Exit(exit) => return Ok((stdout, stderr, exit)),
        }
    }
}
