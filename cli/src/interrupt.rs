//! Ctrl-C and SIGTERM: the first asks a command to finish cleanly, and the second ends it.

use std::io;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// `timeout` and some supervisors signal both a process and its group, so one request can arrive twice.
const SAME_REQUEST: Duration = Duration::from_secs(1);

/// Starts listening. Until this is called, a signal has its usual effect.
pub fn listen() -> io::Result<CancellationToken> {
    let (mut signals, asked) = (Signals::new()?, CancellationToken::new());
    let token = asked.clone();
    tokio::spawn(async move {
        signals.next().await;
        asked.cancel();
        let first = Instant::now();
        while first.elapsed() < SAME_REQUEST {
            signals.next().await;
        }
        note!("error: interrupted again, so leaving work unfinished");
        std::process::exit(1);
    });
    Ok(token)
}

#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
