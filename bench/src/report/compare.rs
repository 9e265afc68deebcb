//! Finds the figures that differ between two runs by more than their noise.

use super::Report;
use super::text::{Table, number};

/// A figure has moved if its two likely ranges do not overlap.
pub fn compare(before: &Report, after: &Report) -> String {
    let mut lines = vec![format!("A: {}", before.host), format!("B: {}", after.host)];
    if before.host.to_string() != after.host.to_string() {
        lines.push("These ran on different hosts, which may be all that differs.".into());
    }
    let shared =
        before.figures.iter().filter_map(|(name, a)| Some((name, a, after.figures.get(name)?)));
    let (moved, still): (Vec<_>, Vec<_>) =
        shared.partition(|(_, a, b)| a.high < b.low || b.high < a.low);
    if !moved.is_empty() {
        let rows = moved.iter().map(|(name, a, b)| {
            let change = format!("{:+.0}%", (b.value / a.value - 1.0) * 100.0);
            [(*name).clone(), number(a.value), number(b.value), change]
        });
        lines.push(Table::new("Beyond the noise", ["", "A", "B", "change"], rows).to_string());
    }
    let lone = before.figures.len() + after.figures.len() - 2 * (moved.len() + still.len());
    let [a, b] = [before, after].map(|report| report.errors.values().sum::<u64>());
    lines.push(format!(
        "Moved: {}. Within the noise: {}. In one run only: {lone}. Errors: {a} in A, {b} in B.",
        moved.len(),
        still.len()
    ));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_beyond_both_ranges_is_named() {
        let (mut before, mut after) = (Report::default(), Report::default());
        before.add_value("steady", &[9.9, 10.0, 10.1]);
        after.add_value("steady", &[14.9, 15.0, 15.1]);
        before.add_value("jumpy", &[5.0, 10.0, 14.0]);
        after.add_value("jumpy", &[13.0, 15.0, 20.0]);
        after.add_value("new", &[1.0]);
        let text = compare(&before, &after);
        assert!(text.contains("steady  10.0  15.0    +50%") && !text.contains("jumpy"), "{text}");
        assert!(text.contains("Moved: 1. Within the noise: 1. In one run only: 1."));
    }
}
