//! A report as one page that needs no other file.

use super::Report;
use super::text::Table;

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:60em;margin:2em auto;\
    padding:0 1em;color:#222}table{border-collapse:collapse}td,th{padding:.15em .8em;\
    text-align:right;border-bottom:1px solid #ddd}td:first-child{text-align:left}\
    svg{max-width:100%;height:auto}";

pub fn page(report: &Report, plots: &[(&str, String)]) -> String {
    let made = format!("{} at {}", report.command, report.started_at);
    let lines = report.preamble().into_iter().chain([made, report.summary()]);
    let lines: String = lines.map(|line| format!("<p>{}</p>\n", escape(&line))).collect();
    let plots: String = plots.iter().map(|(_, svg)| svg.as_str()).collect();
    let tables: String = report.tables().iter().rev().map(table).collect();
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <title>Kindling benchmark</title>\n<style>{STYLE}</style>\n\
         <h1>Kindling benchmark</h1>\n{lines}{plots}{tables}</html>\n"
    )
}

fn table(table: &Table) -> String {
    let rows = table.rows.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells: String =
            row.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect();
        format!("<tr>{cells}</tr>\n")
    });
    format!("<h2>{}</h2>\n<table>\n{}</table>\n", table.title, rows.collect::<String>())
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kindling_client::model::Source;
    use kindling_loadgen::{Sample, Tally};

    use super::*;

    #[test]
    fn a_servers_words_stay_text() {
        let (mut report, mut tally, time) =
            (Report::default(), Tally::default(), Duration::from_millis(2));
        let phases = vec![("<script>".into(), 1.0)];
        tally.record(Ok(Sample { source: Source::Pool, create: time, first_output: time, phases }));
        tally.record(Err(anyhow::anyhow!("<script>")));
        report.host.cpu = "<script>".into();
        report.add_tally("load", &tally);
        let folder = tempfile::tempdir().unwrap();
        report.save(folder.path()).unwrap();
        let page = std::fs::read_to_string(folder.path().join("report.html")).unwrap();
        assert!(
            page.contains("<svg") && page.contains("&lt;script&gt;") && !page.contains("<script")
        );
    }
}
