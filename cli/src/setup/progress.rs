//! Shows the steps of `setup`: a spinner on a terminal, and plain lines in a log.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

pub struct Step(ProgressBar);

impl Step {
    pub fn begin(title: &str) -> Self {
        let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
        let bar = ProgressBar::new_spinner().with_style(style.expect("it is well-formed"));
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
