//! Blocking access to frames, for the parts of the benchmark that must not use the client.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result};
use liftmq_remoting::protocol::Frame;
use liftmq_remoting::protocol::command::{Command, GetRoute, MASTER_ID};
use liftmq_remoting::transport::parse_reply;

pub const BROKER: &str = "broker-a";
/// What a 5.x broker adds to a single send, and liftmq to each message of a batch.
pub const STAMP: &str = "CLUSTER\x01DefaultCluster\x02MSG_REGION\x01DefaultRegion\x02TRACE_ON\x01true\x02";

/// Reads a socket a buffer at a time, and hands out whole frames without copying them.
pub struct Frames<S = TcpStream> {
    pub socket: S,
    buffer: Vec<u8>,
    filled: usize,
}

impl<S: Read> Frames<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, buffer: vec![0; 256 * 1024], filled: 0 }
    }

    /// Reads once, and calls `each` with what follows each complete frame's length.
    pub fn read(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let read = self.socket.read(&mut self.buffer[self.filled..])?;
        anyhow::ensure!(read > 0, "the connection was closed");
        self.filled += read;
        let (mut start, mut next_len) = (0, 0);
        while let Some((prefix, rest)) = self.buffer[start..self.filled].split_first_chunk() {
            next_len = Frame::length(*prefix)?;
            let Some(frame) = rest.get(..next_len) else { break };
            each(frame)?;
            start += 4 + next_len;
        }
        if start > 0 {
            self.buffer.copy_within(start..self.filled, 0);
            self.filled -= start;
        }
        self.buffer.resize(self.buffer.len().max(2 * next_len), 0);
        Ok(())
    }
}

pub fn connect(address: &str) -> Result<TcpStream> {
    let socket = TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
    Ok(socket)
}

/// One request on a connection of its own.
pub fn call<C: Command>(address: &str, command: &C) -> Result<C::Reply> {
    let (mut socket, mut request, mut reply) = (connect(address)?, Vec::new(), None);
    command.to_request().encode(&mut request);
    socket.write_all(&request)?;
    let mut frames = Frames::new(socket);
    loop {
        frames.read(|frame| Ok(Frame::decode(frame.to_vec().into()).map(|frame| reply = Some(frame))?))?;
        if let Some(reply) = &reply {
            return Ok(parse_reply::<C>(reply)?);
        }
    }
}

/// The address of the topic's one broker, and its number of queues.
pub fn locate(name_server: &str, topic: &str) -> Result<(String, i32)> {
    let route = call(name_server, &GetRoute { topic: topic.into(), ..GetRoute::default() })?.0;
    let address = route.broker_datas.first().and_then(|broker| broker.broker_addrs.get(&MASTER_ID));
    let queues = route.queue_datas.first().map(|queues| queues.write_queue_nums);
    address.cloned().zip(queues).context("the route lists no broker")
}
