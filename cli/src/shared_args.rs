//! Flags and value parsers that several commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use kindling_runtime::TlsFiles;

#[derive(Args)]
pub struct HostArgs {
    /// The VMM [default: auto]
    #[arg(long)]
    pub vmm: Option<Vmm>,
    /// Settings in TOML; flags take precedence
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct TlsArgs {
    /// Serve HTTPS with this certificate, followed by its chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_certificate: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    pub tls_key: Option<PathBuf>,
}

impl TlsArgs {
    pub fn files(self) -> Option<TlsFiles> {
        self.tls_certificate
            .zip(self.tls_key)
            .map(|(certificate, key)| TlsFiles { certificate, key })
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Vmm {
    /// Firecracker where KVM is usable, and QEMU elsewhere
    Auto,
    Firecracker,
    Qemu,
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no \"=\"")
}

/// Returns the time in RFC 3339. A date stands for its start in UTC.
pub fn time_or_age(text: &str) -> Result<String, &'static str> {
    let ago = |age: Span| Timestamp::now().to_zoned_datetime(TimeZone::UTC).checked_sub(age.abs());
    let time = text
        .parse()
        .or_else(|_| format!("{text}T00:00:00Z").parse())
        .or_else(|_| text.parse().and_then(ago).map(|it| it.timestamp()));
    time.map(|it| it.to_string())
        .map_err(|_| "it must be like 2030-01-31T09:00:00Z, 2030-01-31 or 1h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_takes_a_time_or_an_age() {
        assert_eq!(time_or_age("2030-01-31T10:00:00+01:00").unwrap(), "2030-01-31T09:00:00Z");
        assert_eq!(time_or_age("2030-01-31").unwrap(), "2030-01-31T00:00:00Z");
        for (text, seconds) in [("90s", 90), ("1h", 3600), ("1h30m", 5400), ("2d", 172_800)] {
            let time: Timestamp = time_or_age(text).unwrap().parse().unwrap();
            let age = Timestamp::now().duration_since(time).as_secs();
            assert!((seconds..seconds + 60).contains(&age), "{text}: {age}");
        }
        for text in ["", "1", "yesterday", "2030-01-32", "19000y"] {
            assert!(time_or_age(text).is_err(), "{text}");
        }
    }
}
