//! Turns lifecycle events into rows of a sandbox's log, and rows into lines.

use jiff::Timestamp;
use kindling_metastore::LogRow;
use kindling_model::LogLine;

use crate::journal::EventRecord;

/// A reply has at most this many rows, and about this many bytes.
pub const MAX_ROWS: i64 = 500;
const MAX_BYTES: usize = 512 << 10;

/// What a line costs besides its text.
const LINE_BYTES: usize = 80;

pub fn row_of((id, event): (u64, EventRecord)) -> LogRow {
    let kind = serde_json::json!(event.kind).as_str().unwrap_or_default().replace('_', " ");
    let checkpoint = event.checkpoint.map(|id| format!(" ({id})")).unwrap_or_default();
    let message =
        event.message.map(|text| format!(": {}", text.replace('\0', ""))).unwrap_or_default();
    LogRow {
        sandbox: event.sandbox_id.to_string(),
        at_us: event.at.as_microsecond(),
        id: id as i64,
        tenant: event.tenant.to_string(),
        is_console: false,
        text: format!("{kind}{checkpoint}{message}"),
    }
}

/// Takes the rows newest first, and returns the lines oldest first.
pub fn lines(rows: Vec<LogRow>) -> Vec<LogLine> {
    let newest_first = rows.iter().flat_map(|row| {
        let at = Timestamp::from_microsecond(row.at_us).unwrap_or_default();
        let source = if row.is_console { "console" } else { "lifecycle" };
        let texts = row.text.lines().rev().map(str::trim_end).filter(|text| !text.is_empty());
        texts.map(move |text| LogLine::new(at, source, text.into()))
    });
    let mut bytes = 0;
    let mut lines: Vec<_> = newest_first
        .take_while(|line| {
            bytes += line.message.len() + LINE_BYTES;
            bytes <= MAX_BYTES
        })
        .collect();
    lines.reverse();
    lines
}
