//! The limit: a socket that replays frames encoded in advance, and only counts the replies.

use std::io::{IoSlice, Read, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use liftmq_remoting::protocol::batch::BatchWriter;
use liftmq_remoting::protocol::command::{Command, Pull, SendMessage, expression_type, pull_flag};
use liftmq_remoting::protocol::{Fields, names, signing};

use super::{CREDENTIALS, Driver, Load, Round, Stopwatch, Work};
use crate::sink;
use crate::wire::{self, Frames, STAMP};

/// Bytes of distinct send frames, so that the broker's index sees many ids, as it does from a client.
const DISTINCT_BYTES: usize = 16 * 1024 * 1024;
const PULLED_AT_ONCE: u64 = 32;
const MOST_PULLS: u64 = 100_000;

trait Socket: Read + Write {}

impl<S: Read + Write> Socket for S {}

pub struct Bare {
    replies: Frames<Box<dyn Socket>>,
    requests: Vec<Bytes>,
    /// With TLS, it also computes a signature for each request as it leaves.
    signs: bool,
    messages_per_request: u64,
    most_messages: u64,
    in_flight: u64,
}

impl Bare {
    pub fn start(load: &Load) -> Result<Self> {
        let (address, queues) = wire::locate(&load.name_server, &load.topic)?;
        let (requests, messages_per_request) = match load.work {
            Work::Send => {
                let count = (DISTINCT_BYTES / (load.batch * (load.size + 128))).max(queues as usize);
                let body = Bytes::from(load.read_body()?);
                (
                    (0..count).map(|index| send_frame(load, &body, index, index as i32 % queues)).collect(),
                    load.batch as u64,
                )
            }
            Work::Consume => {
                let count = (load.backlog / PULLED_AT_ONCE).min(MOST_PULLS) as i32;
                (
                    (0..count).map(|index| pull_frame(load, index % queues, index / queues)).collect(),
                    PULLED_AT_ONCE,
                )
            }
            _ => bail!("the bare socket only sends or consumes"),
        };
        let socket = wire::connect(&address)?;
        let socket: Box<dyn Socket> = match &load.secure {
            Some(certificate) => Box::new(sink::connect_securely(socket, certificate)?),
            None => Box::new(socket),
        };
        Ok(Self {
            replies: Frames::new(socket),
            requests,
            signs: load.secure.is_some(),
            messages_per_request,
            most_messages: load.backlog,
            in_flight: load.in_flight.unwrap_or(16) as u64,
        })
    }
}

impl Driver for Bare {
    fn round(&mut self, length: Duration) -> Result<Round> {
        let watch = Stopwatch::start();
        let (mut requests, mut sent, mut answered) = (self.requests.iter().cycle(), 0, 0);
        let most_requests = self.most_messages / self.messages_per_request;
        loop {
            let wanted = if watch.began.elapsed() < length {
                (answered + self.in_flight).min(most_requests)
            } else {
                sent
            };
            let leaving = requests.by_ref().take((wanted - sent) as usize).inspect(|frame| {
                if self.signs {
                    let body = std::slice::from_ref(*frame);
                    std::hint::black_box(signing::signature(&Fields::default(), body, CREDENTIALS.1));
                }
            });
            let mut slices: Vec<_> = leaving.map(|frame| IoSlice::new(frame)).collect();
            let mut unwritten = &mut slices[..];
            while !unwritten.is_empty() {
                let written = self.replies.socket.write_vectored(unwritten)?;
                IoSlice::advance_slices(&mut unwritten, written);
            }
            self.replies.socket.flush()?;
            sent = wanted;
            if answered == sent {
                return Ok(watch.stop(answered * self.messages_per_request));
            }
            self.replies.read(|_| {
                answered += 1;
                Ok(())
            })?;
        }
    }
}

/// With the properties that liftmq gives its messages, so that the broker has the same work.
fn send_frame(load: &Load, body: &Bytes, index: usize, queue_id: i32) -> Bytes {
    let id = |item: usize| {
        let number = (index * load.batch + item) as u64;
        format!("{}UNIQ_KEY\x01{:08X}{number:024X}\x02", load.shape.properties(number), std::process::id())
    };
    let mut request = SendMessage {
        group: "bench".into(),
        topic: load.topic.clone(),
        default_topic: names::AUTO_CREATE_TOPIC.into(),
        default_queue_count: 4,
        queue_id: Some(queue_id),
        sys_flag: Some(0),
        born_timestamp: Some(1_700_000_000_000),
        flag: Some(0),
        properties: id(0),
        body: body.clone(),
        ..SendMessage::default()
    };
    if load.batch > 1 {
        let mut batch = BatchWriter::new(Vec::new());
        (0..load.batch).for_each(|item| batch.push(0, body, [id(item).as_bytes(), STAMP.as_bytes()]));
        (request.batch, request.properties, request.body) =
            (Some(true), String::new(), batch.finish(Into::into).concat().into());
    }
    let (mut frame, mut encoded) = (request.to_request(), Vec::new());
    frame.header.code = if load.batch > 1 { SendMessage::CODE_BATCH } else { SendMessage::CODE };
    frame.encode(&mut encoded);
    encoded.into()
}

fn pull_frame(load: &Load, queue_id: i32, page: i32) -> Bytes {
    let request = Pull {
        group: "bench".into(),
        topic: load.topic.clone(),
        queue_id,
        offset: i64::from(page) * PULLED_AT_ONCE as i64,
        max_messages: PULLED_AT_ONCE as i32,
        sys_flag: pull_flag::INLINE_SUBSCRIPTION,
        subscription: "*".into(),
        expression_type: expression_type::TAG.into(),
        ..Pull::default()
    };
    let mut encoded = Vec::new();
    request.to_request().encode(&mut encoded);
    encoded.into()
}
