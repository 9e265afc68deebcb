//! A report as tables, which the terminal and the HTML page both show.

use std::fmt;

use super::{Host, Outcome, Report};

pub struct Table {
    pub title: &'static str,
    /// The first row is the header.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        title: &'static str,
        head: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        Self {
            title,
            rows: [head.map(Into::into)].into_iter().chain(rows).map(Into::into).collect(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "\n{}", self.title)?;
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        for row in &self.rows {
            for (column, cell) in row.iter().enumerate() {
                let (cell, width) = (replace_controls(cell), width(column).unwrap_or(0));
                match column {
                    0 => write!(out, "  {cell:width$}")?,
                    _ => write!(out, "  {cell:>width$}")?,
                }
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

/// Replaces control characters, since text from a remote server may contain any.
fn replace_controls(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Formats to three significant digits.
pub fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|bound| value.abs() < **bound).count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if *self == Self::default() {
            return out.write_str("Another kind of server; its VMM and hardware are not known");
        }
        let Self { vmm, vmm_version, accelerator, cpu, shards, .. } = self;
        let text = format!("{vmm} {vmm_version} on {accelerator}; {cpu}; shards: {shards}");
        out.write_str(&replace_controls(&text))
    }
}

/// The series that the summary shows, each with its title.
const MAIN_SERIES: [(&str, &str); 7] = [
    ("hit.create", "Create, from the pool"),
    ("hit.first_output", "Create, to a command's first output"),
    ("floor", "That command in a running sandbox"),
    ("miss.first_output", "With the pool empty, to first output"),
    ("suspend", "Suspend"),
    ("wake.first_output", "Wake, to first output"),
    ("fork_of_8.first_output", "Fork of 8, to first output"),
];

impl Report {
    /// About ten lines: what it ran on, the main latencies, and any errors.
    pub fn main_figures(&self) -> String {
        let rows = MAIN_SERIES.into_iter().filter_map(|(name, title)| {
            let series = self.series.iter().find(|series| series.name == name)?;
            Some([title.into(), number(series.at(50)), number(series.at(90))])
        });
        let mut text = self.platform().join("\n");
        text += &Table::new("", ["Milliseconds", "p50", "p90"], rows).to_string()[1..];
        text.extend(
            self.errors.keys().map(|error| format!("Error: {}\n", replace_controls(error))),
        );
        text.trim_end().into()
    }

    pub(super) fn preamble(&self) -> Vec<String> {
        [self.platform(), self.method.clone()].concat()
    }

    pub(crate) fn platform(&self) -> Vec<String> {
        let caveat = "The guests are emulated: these are not the times of KVM on real hardware.";
        let caveat = (!matches!(&*self.host.accelerator, "kvm" | "")).then(|| caveat.into());
        [self.host.to_string()].into_iter().chain(caveat).collect()
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let series = self.series.iter().map(|series| {
            let [p50, p90, p99, max] = [50, 90, 99, 100].map(|at| number(series.at(at)));
            [series.name.clone(), p50, p90, p99, max, series.count.to_string()]
        });
        let phases = self.phases.iter();
        let phases = phases.map(|p| [format!("{}: {}", p.scenario, p.name), number(p.p50_ms)]);
        let values = self.figures.iter().filter(|(name, _)| !name.contains('.'));
        let values = values.map(|(name, figure)| [name.clone(), number(figure.value)]);
        let errors = self.errors.iter().map(|(error, count)| [error.clone(), count.to_string()]);
        let verdicts = self.verdicts.iter().map(|verdict| {
            let outcome = match verdict.outcome {
                Outcome::Met => "met",
                Outcome::Missed => "MISSED",
                Outcome::NotMeasured => "not measured",
            };
            let value = verdict.value.map_or("-".into(), number);
            [verdict.name.clone(), value, verdict.bound.clone(), outcome.into()]
        });
        let mut tables = vec![
            Table::new("Latency, in ms", ["", "p50", "p90", "p99", "max", "samples"], series),
            Table::new("Phases of a create, in ms; `agent` is the guest's", ["", "p50"], phases),
            self.counts(),
            Table::new("Other figures", ["", "value"], values),
            Table::new("Errors", ["", "count"], errors),
            Table::new("Targets", ["", "measured", "target", "verdict"], verdicts),
        ];
        tables.retain(|table| table.rows.len() > 1);
        tables
    }

    fn counts(&self) -> Table {
        let names = self.figures.keys().filter_map(|name| name.strip_prefix("counts.hit."));
        let rows = names.map(|name| {
            let [hit, miss, file, wake, child] = ["hit", "miss", "miss_file", "wake", "fork_child"]
                .map(|scenario| {
                    let figure = self.figures.get(&format!("counts.{scenario}.{name}"));
                    figure.map_or("-".into(), |figure| figure.value.to_string())
                });
            [name.into(), hit, miss, file, wake, child]
        });
        Table::new(
            "Counts, to first output",
            ["", "hit", "miss", "by file", "wake", "a fork's child"],
            rows,
        )
    }

    pub(super) fn summary(&self) -> String {
        let count = |outcome| self.verdicts.iter().filter(|v| v.outcome == outcome).count();
        let [met, missed, left] = [Outcome::Met, Outcome::Missed, Outcome::NotMeasured].map(count);
        let errors = format!("Errors: {}.", self.errors.values().sum::<u64>());
        match self.verdicts.len() {
            0 => errors,
            _ => format!("Targets: {met} met, {missed} missed, {left} not measured. {errors}"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", self.preamble().join("\n"))?;
        self.tables().iter().try_for_each(|table| table.fmt(out))?;
        write!(out, "\n{}", self.summary())
    }
}
