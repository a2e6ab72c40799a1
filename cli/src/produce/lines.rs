//! Cuts a stream into numbered lines, holding no more than one at a time.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem::Finder;

const CHUNK: usize = 64 * 1024;

#[derive(Clone)]
pub enum Framing {
    /// LF or CRLF. Lines of nothing but white space are skipped.
    Lines,
    Delimiter(Vec<u8>),
    Whole,
}

#[derive(Debug, PartialEq)]
pub struct Line {
    pub number: u64,
    /// The bytes, or why there are none.
    pub content: Result<Bytes, String>,
}

pub struct Splitter<R> {
    input: R,
    framing: Framing,
    finder: Option<Finder<'static>>,
    limit: usize,
    /// Read into, as a line that waits to be sent keeps all of `buffer`'s room alive.
    chunk: Vec<u8>,
    buffer: BytesMut,
    /// How much of the buffer is known to start no delimiter.
    searched: usize,
    /// The current line is over the limit, and is being read only to find its end.
    is_overlong: bool,
    has_ended: bool,
    pub lines_read: u64,
}

impl<R: Read> Splitter<R> {
    pub fn new(input: R, framing: Framing, limit: usize) -> Self {
        let finder = match &framing {
            Framing::Lines => Some(Finder::new(b"\n")),
            Framing::Delimiter(delimiter) => Some(Finder::new(delimiter).into_owned()),
            Framing::Whole => None,
        };
        let buffer = BytesMut::new();
        Self {
            input,
            framing,
            finder,
            limit,
            chunk: vec![0; CHUNK],
            buffer,
            searched: 0,
            is_overlong: false,
            has_ended: false,
            lines_read: 0,
        }
    }

    /// The lines that one more read completes, which may be none; `None` after the end.
    pub fn next_lines(&mut self) -> io::Result<Option<Vec<Line>>> {
        if self.has_ended {
            return Ok(None);
        }
        let (mut lines, size) = (Vec::new(), self.input.read(&mut self.chunk)?);
        self.buffer.extend_from_slice(&self.chunk[..size]);

        let width = self.finder.as_ref().map_or(1, |finder| finder.needle().len());
        while let Some(at) =
            self.finder.as_ref().and_then(|finder| finder.find(&self.buffer[self.searched..]))
        {
            let length = std::mem::take(&mut self.searched) + at;
            lines.extend(self.take_line(length));
            self.buffer.advance(width);
        }
        self.searched = self.buffer.len().saturating_sub(width - 1);
        // One byte more is allowed for, as it may be the CR of a CRLF.
        if self.searched > self.limit.saturating_add(1) {
            self.buffer.advance(std::mem::take(&mut self.searched));
            self.is_overlong = true;
        }
        let is_whole = matches!(self.framing, Framing::Whole);
        self.has_ended = size == 0 || (is_whole && self.is_overlong);
        if self.has_ended && (is_whole || self.is_overlong || !self.buffer.is_empty()) {
            lines.extend(self.take_last_line());
        }
        Ok(Some(lines))
    }

    fn take_last_line(&mut self) -> Option<Line> {
        let mut line = self.take_line(self.buffer.len())?;
        match (&self.framing, &line.content) {
            (Framing::Lines, Ok(bytes)) if line.number == 1 && bytes.contains(&b'\r') => {
                line.content = Err(r"the input has CRs and no LF; use --delimiter '\r', or --whole".into());
            }
            // What `echo` and editors put after the last delimiter.
            (Framing::Delimiter(_), Ok(bytes)) if matches!(&bytes[..], b"\n" | b"\r\n") => return None,
            _ => {}
        }
        Some(line)
    }

    fn take_line(&mut self, length: usize) -> Option<Line> {
        let mut bytes = self.buffer.split_to(length).freeze();
        self.lines_read += 1;
        let is_blank = match self.framing {
            Framing::Lines => {
                bytes.truncate(bytes.iter().rposition(|byte| *byte != b'\r').map_or(0, |last| last + 1));
                bytes.trim_ascii().is_empty()
            }
            Framing::Delimiter(_) => bytes.is_empty(),
            Framing::Whole => false,
        };
        let content = if std::mem::take(&mut self.is_overlong) || bytes.len() > self.limit {
            Err(format!("it is longer than the limit of {} bytes (--max-size)", self.limit))
        } else if is_blank {
            return None;
        } else {
            Ok(bytes)
        };
        Some(Line { number: self.lines_read, content })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::produce::decode::as_utf8;

    /// Gives at most this many bytes to each read.
    struct Trickle(io::Cursor<Vec<u8>>, usize);

    impl Read for Trickle {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            let most = out.len().min(self.1);
            self.0.read(&mut out[..most])
        }
    }

    /// The lines as `number:text`, which must not depend on how the bytes arrive.
    fn split(input: &[u8], framing: &Framing) -> Vec<String> {
        let results = [1, 2, 3, 7, CHUNK].map(|step| {
            let input = as_utf8(Trickle(io::Cursor::new(input.to_vec()), step)).unwrap();
            let (mut splitter, mut shown) = (Splitter::new(input, framing.clone(), 10), Vec::new());
            loop {
                match splitter.next_lines() {
                    Ok(Some(lines)) => shown.extend(lines.into_iter().map(|line| {
                        format!(
                            "{}:{}",
                            line.number,
                            line.content.map_or("refused".into(), crate::text::escape)
                        )
                    })),
                    Ok(None) => return shown,
                    Err(_) => return [shown, vec![format!("{}:damaged", splitter.lines_read + 1)]].concat(),
                }
            }
        });
        assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
        results[0].clone()
    }

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_way_of_saving_gives_the_same_lines() {
        let windows = "a\r\n \t\r\n 订🦀\r\n";
        let marked = format!("\u{feff}{windows}");
        for input in [
            "a\n\n 订🦀\n".into(),
            "a\n\n 订🦀".into(),
            "a\r\r\n\n 订🦀\n\n\n".into(),
            marked.clone().into_bytes(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            utf16(windows, u16::to_le_bytes),
            utf16(windows, u16::to_be_bytes),
        ] {
            assert_eq!(split(&input, &Framing::Lines), ["1:a", "3: 订🦀"], "{input:?}");
        }
    }

    #[test]
    fn an_overlong_line_is_refused_alone() {
        let input = format!("0123456789\r\n0123456789x\n{}\nz\n{0}", "y".repeat(99));
        let expected = ["1:0123456789", "2:refused", "3:refused", "4:z", "5:refused"];
        assert_eq!(split(input.as_bytes(), &Framing::Lines), expected);
    }

    #[test]
    fn a_line_that_comes_alone_holds_little_memory() {
        let input = Trickle(io::Cursor::new(b"a\n".repeat(100)), 2);
        let (mut splitter, mut waiting) = (Splitter::new(input, Framing::Lines, 10), Vec::new());
        while let Some(lines) = splitter.next_lines().unwrap() {
            waiting.extend(lines);
            assert!(splitter.buffer.capacity() < 1024);
        }
        assert_eq!(waiting.len(), 100);
    }

    #[test]
    fn a_delimiter_may_straddle_reads() {
        let input = format!("a\nb<>><>{}<>c\r<>\n", "<".repeat(30));
        let expected = [r"1:a\nb", "2:>", "3:refused", r"4:c\r"];
        assert_eq!(split(input.as_bytes(), &Framing::Delimiter(b"<>".into())), expected);
    }

    #[test]
    fn damaged_text_stops_at_its_line() {
        let good = utf16("\u{feff}a\nb", u16::to_le_bytes);
        for damage in [&b"\x00"[..], b"\x00\xd8", b"\x00\xdcx\x00\n\x00"] {
            assert_eq!(split(&[&good, damage].concat(), &Framing::Lines), ["1:a", "2:damaged"]);
        }
        assert_eq!(split(b"a\rb\r", &Framing::Lines), ["1:refused"]);
    }
}
