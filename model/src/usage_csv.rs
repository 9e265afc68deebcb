//! Metered usage as CSV.

use std::collections::BTreeSet;

use crate::MeteredUsage;

/// The first of the labels' keys get columns of their own. The column `metadata` has all, as JSON.
const MAX_LABEL_COLUMNS: usize = 32;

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
    let head =
        COLUMNS.map(String::from).into_iter().chain(keys().map(|key| format!("metadata.{key}")));
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(head).expect("it writes to memory");
    for row in rows {
        let texts = [
            as_text(row.sandbox_id.as_ref()),
            as_text(row.tenant.as_ref()),
            serde_json::json!(row.metadata).to_string(),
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

/// A leading apostrophe keeps a spreadsheet from taking a cell for a formula.
fn as_text(text: Option<&String>) -> String {
    let text = text.map_or("", String::as_str);
    let is_risky = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        || text.starts_with(['\t', '\r', '\n', '\'']);
    if is_risky { format!("'{text}") } else { text.into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_label_stays_one_cell_of_text(key in "[a=,\"\n]{0,3}", value in "[a=+@,;'\"\r\n\t -]{0,6}") {
            let row = MeteredUsage { metadata: [(key.clone(), value.clone())].into(), ..MeteredUsage::default() };
            let text = usage_csv(&[row]);
            let mut reader = csv::Reader::from_reader(text.as_bytes());
            prop_assert_eq!(&reader.headers()?[8], format!("metadata.{key}"));
            let rows: Vec<_> = reader.records().collect::<Result<_, _>>()?;
            prop_assert_eq!(rows.len(), 1);
            prop_assert_eq!(rows[0][8].strip_prefix('\'').unwrap_or(&rows[0][8]), value);
            prop_assert!(rows[0].iter().all(|cell| !cell.trim_start().starts_with(['=', '+', '-', '@'])));
        }
    }
}
