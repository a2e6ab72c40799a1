//! Text as editors save it, turned into plain UTF-8.

use std::io::{self, BufRead, BufReader, Cursor, Read};

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

type ByteOrder = fn([u8; 2]) -> u16;

/// Drops a byte-order mark and converts UTF-16. Other bytes pass as they are.
pub fn as_utf8(mut input: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut head = Vec::new();
    // A byte at a time, so that a short first line from a person or a pipe is not kept waiting.
    while head.len() < 4 && !head.ends_with(b"\n") && input.by_ref().take(1).read_to_end(&mut head)? > 0 {}
    let refuse = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
    let (mark, unit): (usize, Option<ByteOrder>) = match head[..] {
        [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => return refuse("it is UTF-32; save it as UTF-8"),
        [0x1f, 0x8b, 8, ..] => return refuse("it is compressed with gzip; pipe it through zcat"),
        [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => (2, Some(u16::from_be_bytes)),
        [b' '..=b'~', 0, b' '..=b'~' | b'\r' | b'\n', 0] | [b' '..=b'~' | b'\r', 0, b'\n'] => {
            (0, Some(u16::from_le_bytes))
        }
        [0, b' '..=b'~' | b'\r', 0, b' '..=b'~' | b'\r' | b'\n'] => (0, Some(u16::from_be_bytes)),
        _ => (if head.starts_with(UTF8_MARK) { UTF8_MARK.len() } else { 0 }, None),
    };
    let input = Cursor::new(head.split_off(mark)).chain(input);
    Ok(match unit {
        Some(unit) => {
            Box::new(Utf16 { input: BufReader::new(input), unit, ready: Cursor::default(), flaw: None })
        }
        None => Box::new(input),
    })
}

/// Fails where other decoders would put in a replacement character, and so change a message.
struct Utf16<R> {
    input: BufReader<R>,
    unit: ByteOrder,
    ready: Cursor<String>,
    /// Held back until the text before it has been read.
    flaw: Option<io::Error>,
}

impl<R: Read> Utf16<R> {
    fn next_character(&mut self) -> io::Result<char> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "its UTF-16 is damaged or cut short");
        let mut next_unit = || {
            let mut pair = [0; 2];
            let read = self.input.read_exact(&mut pair).map(|()| (self.unit)(pair));
            read.map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { damaged() } else { error })
        };
        let first = next_unit()?;
        let second = (0xd800..0xdc00).contains(&first).then(next_unit).transpose()?;
        char::decode_utf16([first].into_iter().chain(second)).next().and_then(Result::ok).ok_or_else(damaged)
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            let mut text = String::new();
            if self.flaw.is_none() {
                self.input.fill_buf()?;
            }
            while self.flaw.is_none() && !self.input.buffer().is_empty() && text.len() < out.len() {
                match self.next_character() {
                    Ok(character) => text.push(character),
                    Err(error) => self.flaw = Some(error),
                }
            }
            if let Some(error) = self.flaw.take_if(|_| text.is_empty()) {
                return Err(error);
            }
            self.ready = Cursor::new(text);
        }
        self.ready.read(out)
    }
}
