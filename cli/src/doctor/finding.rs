//! What the doctor has found, printed as it is found.

use std::io::IsTerminal;

use crossterm::style::Stylize;

use crate::failure::Result;
use crate::table::{Style, Table};
use crate::text;

pub struct Findings {
    style: Style,
    pub faults: usize,
}

impl Findings {
    pub fn new(style: Style) -> Self {
        Self { style, faults: 0 }
    }

    pub fn ok(&mut self, check: &str, text: String) -> Result {
        self.print("ok", check, &text, None)
    }

    /// Worth knowing, but perhaps as it should be.
    pub fn warning(&mut self, check: &str, text: String, remedy: &str) -> Result {
        self.print("warning", check, &text, Some(remedy))
    }

    pub fn fault(&mut self, check: &str, text: String, remedy: &str) -> Result {
        self.faults += 1;
        self.print("fault", check, &text, Some(remedy))
    }

    /// A check that could not be made must not pass for a clean bill of health.
    pub fn unanswered(&mut self, subject: &str, error: &liftmq::Error) -> Result {
        self.fault("unanswered", format!("cannot examine {subject}: {error}"), "Mend that, and ask again.")
    }

    fn print(&self, status: &str, check: &str, text: &str, remedy: Option<&str>) -> Result {
        if self.style.json {
            return Table::new("status check text remedy", [row![status, check, text, remedy]])
                .print(self.style);
        }
        let label = format!("{status:<7}");
        let label = match status {
            _ if !std::io::stdout().is_terminal() => label,
            "ok" => label.green().to_string(),
            "warning" => label.yellow().to_string(),
            _ => label.red().bold().to_string(),
        };
        let remedy =
            remedy.map(|remedy| format!("         -> {}\n", text::escape(remedy))).unwrap_or_default();
        text::write(format!("{label}  {check}: {}\n{remedy}", text::escape(text)).as_bytes())
    }
}

/// A name for a command that will be pasted.
pub fn shell_word(name: &str) -> String {
    let is_plain =
        name.chars().all(|character| character.is_ascii_alphanumeric() || "%_-.@".contains(character));
    if is_plain { name.into() } else { format!("'{}'", name.replace('\'', r"'\''")) }
}
