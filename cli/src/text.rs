//! Writing to stdout and stderr, so that other people's text cannot command a terminal.

use std::fmt::Write as _;
use std::io::{self, Write};

use crate::failure::{Failure, Result};

/// Writes one escaped line to stderr.
macro_rules! note {
    ($($arguments:tt)*) => { $crate::text::write_note(&format!($($arguments)*)) };
}

/// Writes one escaped line to stdout, and returns the result.
macro_rules! say {
    ($($arguments:tt)*) => { $crate::text::write(($crate::text::escape(format!($($arguments)*)) + "\n").as_bytes()) };
}

pub fn write_note(text: &str) {
    // With stderr gone there is nobody left to tell.
    let _ = io::stderr().write_all((escape(text) + "\n").as_bytes());
}

/// `Stdout` reports success where its descriptor is not open for writing, and a `File` does not.
#[cfg(unix)]
fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    use std::os::fd::AsFd;
    std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?).write_all(bytes)
}

#[cfg(not(unix))]
fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush())
}

pub fn write(bytes: &[u8]) -> Result {
    write_stdout(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => Failure::Failed(format!("cannot write to stdout: {error}")),
    })
}

/// Control characters, and those that reorder the text around them.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out unsafe characters, and bytes that are not UTF-8.
pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut shown = String::with_capacity(bytes.as_ref().len());
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                _ if !is_unsafe(character) => shown.push(character),
                _ if character.is_ascii() => shown.extend((character as u8).escape_ascii().map(char::from)),
                _ => shown.extend(character.escape_unicode()),
            }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

/// `1,234,567`.
pub fn thousands(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `1 queue`, `2 queues`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", thousands(count), if count == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_at_checked(6) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// The number of the line that has this byte.
pub fn line_at(text: &str, byte: usize) -> usize {
    text.bytes().take(byte).filter(|byte| *byte == b'\n').count() + 1
}

#[test]
fn only_what_could_command_a_terminal_is_escaped() {
    assert_eq!(escape("a \"é\" \\ 订单"), "a \"é\" \\ 订单");
    assert_eq!(escape("\x1b[2J\r\n\x7f\u{9b}\u{202e}"), r"\x1b[2J\r\n\x7f\u{9b}\u{202e}");
    assert_eq!(escape(b"a\xffb"), r"a\xffb");
}
