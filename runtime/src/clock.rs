//! The wall clock. A unit test can tie it to tokio's paused time.

use jiff::Timestamp;

/// Rounded to the microsecond, which is what the databases store.
pub fn now() -> Timestamp {
    let now = read();
    now.round(jiff::Unit::Microsecond).unwrap_or(now)
}

#[cfg(not(test))]
fn read() -> Timestamp {
    Timestamp::now()
}

#[cfg(test)]
thread_local! {
    static ORIGIN: std::cell::Cell<Option<(Timestamp, tokio::time::Instant)>> =
        const { std::cell::Cell::new(None) };
}

#[cfg(test)]
fn read() -> Timestamp {
    ORIGIN.get().map_or_else(Timestamp::now, |(time, instant)| time + instant.elapsed())
}

/// On this thread it is now `time`, and the clock advances only with tokio's.
#[cfg(test)]
pub fn follow_tokio_from(time: Timestamp) {
    ORIGIN.set(Some((time, tokio::time::Instant::now())));
}
