//! Shows progress: a spinner on a terminal, and plain lines in a log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

pub struct Step(ProgressBar);

impl Step {
    pub fn begin(title: &str) -> Self {
        let bar = spinner();
        bar.set_message(title.to_owned());
        if bar.is_hidden() {
            eprintln!("{title}...");
        } else {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        Self(bar)
    }

    pub fn end<T>(self, result: Result<T>) -> Result<T> {
        let outcome = if result.is_ok() { "done" } else { "failed" };
        let (title, seconds) = (self.0.message(), self.0.elapsed().as_secs_f64());
        self.0.finish_and_clear();
        eprintln!("{title}: {outcome} in {seconds:.1} s");
        result
    }
}

pub fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    Step::begin(title).end(work())
}

/// A one-line progress display for a benchmark. It has no ticker thread, which would disturb the
/// measurements.
pub struct StatusLine {
    bar: ProgressBar,
    shown_at: Cell<Instant>,
}

impl StatusLine {
    pub fn new() -> Self {
        Self { bar: spinner(), shown_at: Cell::new(Instant::now()) }
    }

    pub fn show(&self, text: String) {
        self.shown_at.set(Instant::now());
        if self.bar.is_hidden() { eprintln!("{text}...") } else { self.bar.set_message(text) }
    }

    /// Like [`Self::show`], but rate-limited, for frequent updates.
    pub fn tick(&self, text: impl FnOnce() -> String) {
        let gap = Duration::from_millis(if self.bar.is_hidden() { 10_000 } else { 250 });
        if self.shown_at.get().elapsed() > gap {
            self.show(text());
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// A progress bar for a transfer. It is shown only on a terminal.
pub fn bytes_bar(name: &str, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => {
            (ProgressBar::new(len), "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
        }
        None => (ProgressBar::no_length(), "{spinner} {msg} {bytes} {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("it is well-formed");
    bar.with_style(style).with_message(name.escape_debug().to_string())
}

fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
    ProgressBar::new_spinner().with_style(style.expect("it is well-formed"))
}
