//! Performance targets: the bounds that a run's figures must meet.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;

use crate::report::{Outcome, Report, Verdict};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Targets {
    version: u32,
    #[serde(default)]
    target: Vec<Target>,
    /// The most that each count may be, by VMM, scenario and count.
    #[serde(default)]
    counts: BTreeMap<String, BTreeMap<String, BTreeMap<String, f64>>>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Target {
    name: String,
    vmm: Option<String>,
    accelerator: Option<String>,
    figure: String,
    per: Option<String>,
    at_most: Option<f64>,
    at_least: Option<f64>,
    /// If set, the target applies only to a run that has its figure.
    #[serde(default)]
    optional: bool,
}

impl Default for Targets {
    fn default() -> Self {
        Self::parse(include_bytes!("../targets.toml")).expect("a test parses it")
    }
}

impl Targets {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text =
            str::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it as UTF-8"))?;
        let mut targets: Self = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(
            targets.version == 1,
            "it has version {}, and needs a newer kindling",
            targets.version
        );
        for (vmm, scenarios) in std::mem::take(&mut targets.counts) {
            for (scenario, bounds) in scenarios {
                targets.target.extend(bounds.into_iter().map(|(count, most)| Target {
                    name: format!("Count of a {scenario}: {count}"),
                    vmm: Some(vmm.clone()),
                    figure: format!("counts.{scenario}.{count}"),
                    at_most: Some(most),
                    ..Target::default()
                }));
            }
        }
        for Target { name, vmm, accelerator, at_most, at_least, .. } in &targets.target {
            ensure!(at_most.xor(*at_least).is_some(), "{name:?} needs one of at_most and at_least");
            for (given, known) in [
                (vmm, &["firecracker", "qemu"][..]),
                (accelerator, &["kvm", "kvm-emulated", "tcg"]),
            ] {
                let given = given.as_deref().unwrap_or(known[0]);
                ensure!(
                    known.contains(&given),
                    "{name:?} names {given:?}, which is none of {known:?}"
                );
            }
        }
        Ok(targets)
    }

    pub fn judge(&self, report: &Report) -> Vec<Verdict> {
        let suits =
            |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|name| name == found);
        let applies = |target: &&Target| {
            suits(&target.vmm, &report.host.vmm)
                && suits(&target.accelerator, &report.host.accelerator)
                && (!target.optional || report.figures.contains_key(&target.figure))
        };
        self.target.iter().filter(applies).map(|target| target.judge(report)).collect()
    }
}

impl Target {
    fn judge(&self, report: &Report) -> Verdict {
        let figure = |name: &String| report.figures.get(name).map(|figure| figure.value);
        let divisor = self.per.as_ref().map_or(Some(1.0), figure);
        let value = figure(&self.figure).zip(divisor).map(|(value, divisor)| value / divisor);
        let value = value.filter(|value| value.is_finite());
        let (least, most) = (self.at_least.unwrap_or(f64::MIN), self.at_most.unwrap_or(f64::MAX));
        Verdict {
            name: self.name.clone(),
            bound: self
                .at_most
                .map_or(format!("at least {least}"), |most| format!("at most {most}")),
            outcome: match value {
                None => Outcome::NotMeasured,
                Some(value) if (least..=most).contains(&value) => Outcome::Met,
                Some(_) => Outcome::Missed,
            },
            value,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn outcome(accelerator: &str, name: &str) -> Option<Outcome> {
        let mut report = Report::default();
        (report.host.vmm, report.host.accelerator) = ("qemu".into(), accelerator.into());
        report.add_value("healthz.p50", &[0.2]);
        report.add_value("hit.create.p50", &[0.5]);
        report.add_value("counts.hit.fsyncs", &[1.0]);
        let verdicts = Targets::default().judge(&report);
        verdicts.into_iter().find(|verdict| verdict.name == name).map(|verdict| verdict.outcome)
    }

    #[test]
    fn a_target_is_met_missed_unmeasured_or_for_another_host() {
        assert_eq!(outcome("tcg", "Hit create / healthz"), Some(Outcome::Met));
        assert_eq!(outcome("tcg", "Count of a hit: fsyncs"), Some(Outcome::Missed));
        assert_eq!(outcome("tcg", "Hit in coding / floor, Node"), None);
        assert_eq!(outcome("tcg", "Miss / baseline"), Some(Outcome::NotMeasured));
        assert_eq!(outcome("kvm-emulated", "Hit create p50, ms"), None);
        assert_eq!(outcome("kvm", "Hit create p50, ms"), Some(Outcome::Met));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn a_saved_file_reads_like_a_clean_one(bom in "\u{feff}?", end in "([ \t]*\r?\n){1,3}") {
            let text = bom + &include_str!("../targets.toml").replace('\n', &end);
            prop_assert_eq!(Targets::parse(text.as_bytes()).unwrap(), Targets::default());
        }
    }
}
