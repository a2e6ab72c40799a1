//! Rows as an aligned table for people, or as lines of JSON for programs.

use clap::Args;
use serde::Serializer;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::failure::Result;
use crate::{json, text};

/// A row of anything that converts to JSON.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$(serde_json::json!($cell)),*] };
}

#[derive(Args, Clone, Copy)]
pub struct Style {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
}

pub struct Table {
    /// The keys in JSON and, in upper case, the headings.
    columns: Vec<&'static str>,
    rows: Vec<Vec<Value>>,
}

impl Table {
    /// `columns` are separated by spaces.
    pub fn new(columns: &'static str, rows: impl IntoIterator<Item = Vec<Value>>) -> Self {
        Self { columns: columns.split_whitespace().collect(), rows: rows.into_iter().collect() }
    }

    /// Names more columns, which the rows already have.
    pub fn and(mut self, columns: &'static str) -> Self {
        self.columns.extend(columns.split_whitespace());
        self
    }

    pub fn print(&self, style: Style) -> Result {
        if !style.json {
            return text::write(self.render().as_bytes());
        }
        let mut out = Vec::new();
        for row in &self.rows {
            json::append(&mut out, &Object(&self.columns, row));
            out.push(b'\n');
        }
        text::write(&out)
    }

    /// The rows as an array of objects, to go within another.
    pub fn to_json(&self) -> Value {
        self.rows.iter().map(|row| serde_json::json!(Object(&self.columns, row))).collect()
    }

    /// Escaped lines, with numbers on the right.
    pub fn render(&self) -> String {
        let heading: Vec<_> = self.columns.iter().map(|name| name.to_uppercase()).collect();
        let cells = self.rows.iter().map(|row| row.iter().map(show).collect());
        let lines: Vec<Vec<String>> = [heading].into_iter().chain(cells).collect();
        let layout = |column: usize| {
            let width = lines.iter().map(|line| line[column].width()).max().unwrap_or(0);
            (width, self.rows.iter().any(|row| row[column].is_number()))
        };
        let layouts: Vec<_> = (0..self.columns.len()).map(layout).collect();
        let mut out = String::new();
        for line in &lines {
            for (cell, (width, is_number)) in line.iter().zip(&layouts) {
                let padding = " ".repeat(width - cell.width());
                out.extend(if *is_number { [&padding, cell, "  "] } else { [cell, &padding, "  "] });
            }
            out.truncate(out.trim_end_matches(' ').len());
            out.push('\n');
        }
        out
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(true) => "yes".into(),
        Value::Bool(false) => "no".into(),
        Value::String(text) if text.is_empty() => "-".into(),
        Value::String(text) => text::escape(text),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(show).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

/// Keeps the order of the columns, which a `Value` would sort.
struct Object<'a>(&'a [&'static str], &'a [Value]);

impl serde::Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

#[test]
fn columns_line_up_by_their_width_on_screen() {
    let table = Table::new("name lag", [row!["订单", 5], row!["a\x1b", 1200], row![None::<u8>, None::<u8>]]);
    assert_eq!(table.render(), "NAME    LAG\n订单      5\na\\x1b  1200\n-         -\n");
}
