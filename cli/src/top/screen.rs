//! The terminal, taken over until this is dropped.

use std::io::{self, Write};

use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use tokio::sync::mpsc;

/// The title, a status line and the table's heading, which do not scroll.
const FIXED_LINES: usize = 3;

pub enum Key {
    Quit,
    Scroll(isize),
    ToggleQueues,
}

pub struct Screen {
    pub keys: mpsc::Receiver<Key>,
    scrolled: usize,
}

fn key_of(event: Event) -> Option<Key> {
    let key = match event {
        Event::Key(key) if key.kind != KeyEventKind::Release => key,
        Event::Resize(..) => return Some(Key::Scroll(0)),
        _ => return None,
    };
    Some(match key.code {
        KeyCode::Char('c' | 'd') if key.modifiers.contains(KeyModifiers::CONTROL) => Key::Quit,
        KeyCode::Char('q') | KeyCode::Esc => Key::Quit,
        KeyCode::Char(' ') | KeyCode::Enter => Key::ToggleQueues,
        KeyCode::Char('j') | KeyCode::Down => Key::Scroll(1),
        KeyCode::Char('k') | KeyCode::Up => Key::Scroll(-1),
        KeyCode::PageDown => Key::Scroll(20),
        KeyCode::PageUp => Key::Scroll(-20),
        _ => return None,
    })
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let (sender, keys) = mpsc::channel(16);
        let screen = Self { keys, scrolled: 0 };
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        std::thread::spawn(move || {
            let mut pressed = std::iter::from_fn(|| event::read().ok()).filter_map(key_of);
            pressed.try_for_each(|key| sender.blocking_send(key).ok())
        });
        Ok(screen)
    }

    pub fn scroll(&mut self, lines: isize) {
        self.scrolled = self.scrolled.saturating_add_signed(lines);
    }

    /// `text` is already escaped.
    pub fn draw(&mut self, text: &str) -> io::Result<()> {
        let height =
            terminal::size().ok().map(|(_, rows)| usize::from(rows)).filter(|rows| *rows > 0).unwrap_or(24);
        let lines: Vec<_> = text.lines().collect();
        let (fixed, rows) = lines.split_at(FIXED_LINES.min(lines.len()));
        self.scrolled = self.scrolled.min(lines.len().saturating_sub(height)).min(rows.len());
        let mut out = Vec::new();
        for (index, line) in fixed.iter().chain(&rows[self.scrolled..]).take(height).enumerate() {
            let styled = if index == FIXED_LINES - 1 { line.reverse() } else { line.stylize() };
            queue!(out, cursor::MoveTo(0, index as u16), Clear(ClearType::CurrentLine), Print(styled))?;
        }
        if lines.len() < height {
            queue!(out, cursor::MoveTo(0, lines.len() as u16), Clear(ClearType::FromCursorDown))?;
        }
        io::stdout().write_all(&out)?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ =
            execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
