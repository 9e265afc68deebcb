//! A report's plots, as SVG. Times span several powers of ten, so their axis is logarithmic.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::text::number;
use super::{Report, Series};

const WIDTH: u32 = 900;
const FONT: (&str, u32) = ("sans-serif", 15);
const MIN_MS: f64 = 0.001;

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// Each plot that has something to show, with its file's name.
pub fn all(report: &Report) -> Result<Vec<(&'static str, String)>> {
    let mut plots = Vec::new();
    for (file, title, suffix, floor) in [
        ("first-output.svg", "First output", ".first_output", "floor"),
        ("create.svg", "Create", ".create", "healthz"),
    ] {
        let wanted = |series: &&Series| series.name.ends_with(suffix) || series.name == floor;
        let series: Vec<_> = report.series.iter().filter(wanted).collect();
        if !series.is_empty() {
            plots.push((file, curves(&caption(title, report), &series, suffix)?));
        }
    }
    if !report.phases.is_empty() {
        plots.push(("phases.svg", phases(report)?));
    }
    Ok(plots)
}

fn caption(title: &str, report: &Report) -> String {
    let host = &report.host;
    if host.vmm.is_empty() {
        return format!("{title}: an unknown VMM and hardware");
    }
    format!("{title}: {} on {}, {}", host.vmm, host.accelerator, host.cpu)
}

fn curves(caption: &str, all: &[&Series], suffix: &str) -> Result<String> {
    let least = all.iter().map(|series| series.at(0)).fold(f64::MAX, f64::min).max(MIN_MS);
    let most = all.iter().map(|series| series.at(100)).fold(least, f64::max);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, 440)).into_drawing_area();
        area.fill(&WHITE)?;
        let (left, legend) = area.split_horizontally(WIDTH - 190);
        let mut chart = ChartBuilder::on(&left)
            .caption(caption, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0..100, (least / 1.5..most * 1.5).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).label_style(FONT).y_label_formatter(&|ms| number(*ms));
        mesh.x_desc("percentile").y_desc("ms").draw()?;
        for (index, (series, colour)) in all.iter().zip(COLOURS.iter().cycle()).enumerate() {
            let stroke = colour.stroke_width(if index < COLOURS.len() { 3 } else { 1 });
            let points = (0..=100).step_by(5).map(|at| (at, series.at(at as usize).max(least)));
            chart.draw_series(LineSeries::new(points, stroke))?;
            let y = 40 + (380 / all.len()).min(24) as i32 * index as i32;
            legend.draw(&PathElement::new([(0, y + 6), (20, y + 6)], stroke))?;
            legend.draw(&Text::new(series.name.trim_end_matches(suffix), (26, y), FONT))?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// The first two scenarios are a hit and a miss; the table has the rest.
fn phases(report: &Report) -> Result<String> {
    let mut scenarios: Vec<_> = report.phases.iter().map(|phase| &phase.scenario).collect();
    scenarios.dedup();
    let shown = report.phases.iter().filter_map(|phase| {
        Some((phase, scenarios.iter().take(2).position(|name| **name == phase.scenario)?))
    });
    let shown: Vec<_> = shown.collect();
    let most = shown.iter().map(|(phase, _)| phase.p50_ms).fold(1.0, f64::max);
    let mut svg = String::new();
    {
        let size = (WIDTH, 110 + 26 * shown.len() as u32);
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(caption("The phases of a create", report), ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(44)
            .build_cartesian_2d((MIN_MS..most * 30.0).log_scale(), 0.0..shown.len() as f64)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).disable_y_mesh().label_style(FONT).x_desc("ms, at p50");
        mesh.x_label_formatter(&|ms| number(*ms)).draw()?;
        for (row, (phase, scenario)) in shown.iter().rev().enumerate() {
            let (y, ms) = (row as f64, phase.p50_ms.max(MIN_MS));
            let bar =
                Rectangle::new([(MIN_MS, y + 0.15), (ms, y + 0.85)], COLOURS[*scenario].filled());
            let label = format!("{}: {} {}", phase.scenario, phase.name, number(phase.p50_ms));
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
            chart.draw_series([bar])?;
            chart.draw_series([Text::new(label, (ms * 1.15, y + 0.5), style)])?;
        }
        area.present()?;
    }
    Ok(svg)
}
