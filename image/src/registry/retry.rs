//! Which failures of a pull are retried, and after what delay.

use std::time::Duration;

use jiff::Timestamp;

/// With a delay that doubles from one second, seven retries outlast two minutes of trouble.
const MAX_RETRIES: u32 = 7;

/// A mirror gets fewer retries, since the pull can fall back to the registry.
const MAX_MIRROR_RETRIES: u32 = 2;

/// If `Retry-After` asks for a longer wait than this, the pull fails instead.
const MAX_DELAY: Duration = Duration::from_secs(300);
const MAX_MIRROR_DELAY: Duration = Duration::from_secs(10);

/// A temporary failure, which is worth retrying.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Transient {
    message: String,
    retry_after: Option<Duration>,
}

impl Transient {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), retry_after: None }
    }

    pub fn connection_lost(error: reqwest::Error) -> Self {
        Self::new(format!("the connection broke: {:#}", anyhow::Error::from(error.without_url())))
    }

    /// `Retry-After` is a count of seconds, or a date.
    pub fn with_retry_after(self, header: Option<&str>) -> Self {
        let until =
            |date: jiff::ZonedDateTime| Timestamp::now().duration_until(date.timestamp()).as_secs();
        let seconds = header.and_then(|text| {
            let from_date = || jiff::fmt::rfc2822::parse(text).ok().map(until);
            text.trim().parse().ok().or_else(|| Some(from_date()?.max(0).unsigned_abs() + 1))
        });
        let Some(seconds) = seconds else { return self };
        let message = format!("{}, and asks for a wait of {seconds} s", self.message);
        Self { message, retry_after: Some(Duration::from_secs(seconds)) }
    }
}

#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// How long to wait before the next attempt, if there is to be one.
    pub fn next(&mut self, error: &anyhow::Error, is_mirror: bool) -> Option<Duration> {
        let (max_retries, max_delay) = if is_mirror {
            (MAX_MIRROR_RETRIES, MAX_MIRROR_DELAY)
        } else {
            (MAX_RETRIES, MAX_DELAY)
        };
        let asked = error.downcast_ref::<Transient>()?.retry_after;
        let delay = asked.unwrap_or_default().max(Duration::from_secs(1 << self.retries));
        self.retries += 1;
        (self.retries <= max_retries && delay <= max_delay).then_some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(error: anyhow::Error) -> Vec<u64> {
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next(&error, false)).map(|it| it.as_secs()).collect()
    }

    #[test]
    fn delays_double_and_follow_retry_after_within_bounds() {
        let busy = |header| anyhow::Error::from(Transient::new("busy").with_retry_after(header));
        assert_eq!(delays(busy(None).context("a layer")), [1, 2, 4, 8, 16, 32, 64]);
        assert_eq!(delays(busy(Some("20"))), [20, 20, 20, 20, 20, 32, 64]);
        assert_eq!(delays(busy(Some("Sun, 06 Nov 1994 08:49:37 GMT")))[0], 1);
        assert_eq!(delays(busy(Some("soon")))[0], 1);
        assert!(delays(busy(Some("Fri, 31 Dec 2100 23:59:59 GMT"))).is_empty());
        assert!(delays(busy(Some("21600"))).is_empty());
        assert!(delays(anyhow::anyhow!("not found")).is_empty());
    }
}
