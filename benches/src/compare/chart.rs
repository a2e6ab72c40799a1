//! A bar chart in SVG: one row for each case, with the real broker beside the sink.

use std::fmt::Write;

use super::cases::Client;
use super::report::{Outcome, rounded};

const CLIENTS: [(Client, &str); 4] = [
    (Client::Liftmq, "#d9480f"),
    (Client::Java, "#4263eb"),
    (Client::Go, "#0c8599"),
    (Client::Rust, "#868e96"),
];
const COLUMNS: [(&str, &str); 2] = [("broker/", "On a real broker"), ("sink/", "Against the sink")];
const CASES: [&str; 5] = ["app", "consume-app", "callers", "ordered", "unbatched"];
const COLUMN_WIDTH: usize = 470;
const LABEL_WIDTH: usize = 70;
const LONGEST_BAR: f64 = 320.0;
const BAR_HEIGHT: usize = 17;
const ROW_HEIGHT: usize = 36 + CLIENTS.len() * BAR_HEIGHT;

pub fn draw(outcomes: &[Outcome]) -> String {
    let (width, height) = (COLUMNS.len() * COLUMN_WIDTH, 50 + CASES.len() * ROW_HEIGHT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#212529">
<rect width="{width}" height="{height}" fill="#fff"/>
"##
    );
    for (column, (prefix, heading)) in COLUMNS.iter().enumerate() {
        let left = 12 + column * COLUMN_WIDTH;
        let _ = writeln!(
            svg,
            r#"<text x="{left}" y="24" font-size="15" font-weight="bold">{heading}: messages a second</text>"#
        );
        for (row, case) in CASES.iter().enumerate() {
            if let Some(outcome) = outcomes.iter().find(|outcome| outcome.id == format!("{prefix}{case}")) {
                draw_case(&mut svg, outcome, left, 56 + row * ROW_HEIGHT);
            }
        }
    }
    svg + "</svg>\n"
}

/// Each case has its own scale, on which its fastest client's bar is the longest.
fn draw_case(svg: &mut String, outcome: &Outcome, left: usize, top: usize) {
    let _ = writeln!(
        svg,
        r#"<text x="{left}" y="{top}" font-weight="bold">{}</text>"#,
        outcome.title.replace('`', "")
    );
    let bars: Vec<_> = CLIENTS
        .iter()
        .filter_map(|(client, colour)| Some((client, colour, outcome.best(*client)?.rate())))
        .collect();
    let fastest = bars.iter().map(|(_, _, rate)| *rate).fold(1.0, f64::max);
    for (index, (client, colour, rate)) in bars.into_iter().enumerate() {
        let (x, y, length) = (
            left + LABEL_WIDTH,
            top + 7 + index * BAR_HEIGHT,
            (rate / fastest * LONGEST_BAR).ceil() as usize,
        );
        let (baseline, after) = (y + 11, x + length + 5);
        let _ = writeln!(
            svg,
            r#"<text x="{left}" y="{baseline}">{client}</text><rect x="{x}" y="{y}" width="{length}" height="14" fill="{colour}"/><text x="{after}" y="{baseline}">{}</text>"#,
            rounded(rate)
        );
    }
}
