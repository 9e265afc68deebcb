//! Metered usage as CSV.

use std::collections::BTreeSet;

use crate::MeteredUsage;

/// The first of the labels' keys get columns of their own. The column `metadata` has all, as JSON.
const MAX_LABEL_COLUMNS: usize = 32;

const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
const OTHER_SEPARATORS: [char; 4] = [';', '\t', '\r', '\n'];

/// Spreadsheets round a longer number.
const MAX_EXACT_DIGITS: usize = 15;

const COLUMNS: [&str; 8] = [
    "sandbox_id",
    "tenant",
    "metadata",
    "running_s",
    "cpu_s",
    "memory_mib_s",
    "disk_mib_s",
    "egress_bytes",
];

pub fn usage_csv(rows: &[MeteredUsage]) -> String {
    let keys: BTreeSet<_> = rows.iter().flat_map(|row| row.metadata.keys()).collect();
    let keys = || keys.iter().take(MAX_LABEL_COLUMNS);
    let head = COLUMNS
        .map(String::from)
        .into_iter()
        .chain(keys().map(|key| as_text(Some(&format!("metadata.{key}")))));
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(head).expect("it writes to memory");
    for row in rows {
        let texts = [
            as_text(row.sandbox_id.as_ref()),
            as_text(row.tenant.as_ref()),
            serde_json::json!(row.metadata).to_string().replace(';', "\\u003b"),
        ];
        let figures =
            [row.running_s, row.cpu_s, row.memory_mib_s, row.disk_mib_s].map(|it| it.to_string());
        let labels = keys().map(|key| as_text(row.metadata.get(*key)));
        out.write_record(
            texts.into_iter().chain(figures).chain([row.egress_bytes.to_string()]).chain(labels),
        )
        .expect("it writes to memory");
    }
    String::from_utf8(out.into_inner().expect("it writes to memory"))
        .expect("it is made of strings")
}

/// A leading apostrophe keeps a spreadsheet from taking a cell for a formula, a date or a number. One that
/// is set to split at semicolons or tabs ignores the quotes, and finds more cells.
fn as_text(text: Option<&String>) -> String {
    let guard = |cell: &str| {
        let start = cell.trim_start_matches(|it: char| it.is_whitespace() || it == '"');
        let is_risky = start.starts_with(FORMULA_STARTS)
            || cell.starts_with('\'')
            || would_be_converted(cell.trim_end_matches(OTHER_SEPARATORS));
        if is_risky { format!("'{cell}") } else { cell.into() }
    };
    text.map_or("", String::as_str).split_inclusive(OTHER_SEPARATORS).map(guard).collect()
}

/// Whether a spreadsheet may read this as a number or a date, and write that otherwise.
fn would_be_converted(cell: &str) -> bool {
    match cell.trim().parse::<f64>() {
        Ok(number) => number.to_string() != cell || cell.len() > MAX_EXACT_DIGITS,
        Err(_) => cell.contains(char::is_numeric) && !cell.contains(char::is_alphabetic),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_number_or_a_date_that_a_spreadsheet_would_change_is_marked() {
        for kept in ["7", "1.5", "v1-2", "sb-0123", "1;2"] {
            assert_eq!(as_text(Some(&kept.into())), kept);
        }
        for marked in ["007", "1e5", "1234567890123456", "1-2", "2030-01-02", "50%", "1,000"] {
            assert_eq!(as_text(Some(&marked.into())), format!("'{marked}"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_label_stays_one_cell_of_text(key in "[a=,;\"\n]{0,3}", value in "[a01=+@,;'\"\r\n\t -]{0,6}") {
            let row = MeteredUsage { metadata: [(key.clone(), value.clone())].into(), ..MeteredUsage::default() };
            let text = usage_csv(&[row]);
            let unmarked = |cell: &str| -> String {
                cell.split_inclusive(OTHER_SEPARATORS).map(|it| it.strip_prefix('\'').unwrap_or(it)).collect()
            };
            let mut reader = csv::Reader::from_reader(text.as_bytes());
            prop_assert_eq!(unmarked(&reader.headers()?[8]), format!("metadata.{key}"));
            let rows: Vec<_> = reader.records().collect::<Result<_, _>>()?;
            prop_assert_eq!(rows.len(), 1);
            prop_assert_eq!(unmarked(&rows[0][8]), &*value);
            prop_assert_eq!(&serde_json::from_str::<serde_json::Value>(&rows[0][2])?[&key], &value);
            for separator in *b",;\t" {
                let mut options = csv::ReaderBuilder::new();
                options.delimiter(separator).has_headers(false).flexible(true);
                for row in options.from_reader(text.as_bytes()).records() {
                    prop_assert!(row?.iter().all(|cell| !cell.trim_start_matches(' ').starts_with(FORMULA_STARTS)), "{text:?}");
                }
            }
        }
    }
}
