//! Puts servers 20 ms away. It listens on a second loopback address, and passes bytes on after a delay.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memchr::memmem;

use crate::wire;

const ONE_WAY: Duration = Duration::from_millis(10);
/// They have one length, so a route keeps its size when one replaces the other.
const NEAR: &str = "127.0.0.1";
const FAR: &str = "127.0.0.2";

/// The distant address of the name server, whose routes name the broker's. The ports are the same in
/// every call.
pub fn name_server(port: u16, broker_port: u16) -> Result<String> {
    static STARTED: OnceLock<()> = OnceLock::new();
    if STARTED.set(()).is_ok() {
        listen(port, true)?;
        listen(broker_port, false)?;
    }
    Ok(format!("{FAR}:{port}"))
}

fn listen(port: u16, has_routes: bool) -> Result<()> {
    let listener = TcpListener::bind((FAR, port))?;
    let relay = move |client: TcpStream| {
        let server = wire::connect(&format!("{NEAR}:{port}"))?;
        server.set_read_timeout(None)?;
        client.set_nodelay(true)?;
        carry(client.try_clone()?, server.try_clone()?, false);
        carry(server, client, has_routes);
        anyhow::Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(relay(client))));
    Ok(())
}

/// A route is small, and so comes in one read.
fn carry(mut from: TcpStream, mut to: TcpStream, has_routes: bool) {
    let (sender, in_transit) = mpsc::channel::<(Instant, Vec<u8>, usize)>();
    let (recycler, spare) = mpsc::channel();
    thread::spawn(move || {
        loop {
            let mut buffer = spare.try_recv().unwrap_or_else(|_| vec![0; 256 * 1024]);
            let Ok(len @ 1..) = from.read(&mut buffer) else { return };
            while has_routes && let Some(at) = memmem::find(&buffer[..len], NEAR.as_bytes()) {
                buffer[at..][..FAR.len()].copy_from_slice(FAR.as_bytes());
            }
            if sender.send((Instant::now() + ONE_WAY, buffer, len)).is_err() {
                return;
            }
        }
    });
    thread::spawn(move || {
        for (due, buffer, len) in in_transit {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
            let _ = recycler.send(buffer);
        }
        to.shutdown(Shutdown::Both)
    });
}
