//! Reads the input on a thread, because a read of a terminal or a pipe cannot be cancelled.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;

use super::lines::Line;

/// Time for the thread to wake, if input is waiting for it.
const LAST_READ: Duration = Duration::from_millis(100);

type Lines = Result<Vec<Line>, String>;

pub(super) struct Input {
    pub lines: mpsc::Receiver<Lines>,
    is_in_read: Arc<AtomicBool>,
}

struct Watched {
    source: Box<dyn Read + Send>,
    is_in_read: Arc<AtomicBool>,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.is_in_read.store(true, Ordering::SeqCst);
        let read = self.source.read(buffer);
        self.is_in_read.store(false, Ordering::SeqCst);
        read
    }
}

impl Input {
    pub fn spawn(
        source: Box<dyn Read + Send>,
        split: impl FnOnce(Box<dyn Read + Send>, mpsc::Sender<Lines>) + Send + 'static,
    ) -> Self {
        let ((sender, lines), is_in_read) = (mpsc::channel(2), Arc::<AtomicBool>::default());
        let source = Box::new(Watched { source, is_in_read: is_in_read.clone() });
        std::thread::spawn(move || split(source, sender));
        Self { lines, is_in_read }
    }

    /// Whether stopping now drops input, including any that the thread is still splitting.
    pub async fn has_more(&mut self) -> bool {
        loop {
            match tokio::time::timeout(LAST_READ, self.lines.recv()).await {
                Ok(lines) => return lines.is_some(),
                Err(_) if self.is_in_read.load(Ordering::SeqCst) => return !self.lines.is_empty(),
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lines_that_are_slow_to_split_count_and_a_silent_pipe_does_not() {
        let mut slow = Input::spawn(Box::new(io::empty()), |_, sender| {
            std::thread::sleep(3 * LAST_READ);
            sender.blocking_send(Ok(Vec::new())).unwrap();
        });
        assert!(slow.has_more().await);
        assert!(!slow.has_more().await);

        let (reader, _writer) = io::pipe().unwrap();
        let mut silent = Input::spawn(Box::new(reader), |mut source, _sender| drop(source.read(&mut [0])));
        assert!(!silent.has_more().await);
    }
}
