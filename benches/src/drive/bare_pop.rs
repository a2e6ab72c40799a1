//! POP's limit: a socket that pops 32 messages, acknowledges them in one request, and reads no record.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use liftmq_remoting::protocol::Frame;
use liftmq_remoting::protocol::command::{
    AckBatch, AckRange, BatchAck, Command, Pop, PopReply, expression_type,
};
use liftmq_remoting::protocol::pop::PopInfo;
use liftmq_remoting::transport::parse_reply;

use super::consume::new_group;
use super::{Driver, Load, Round, Stopwatch};
use crate::wire::{self, Frames};

/// Tells the replies to pops from those to acknowledgements.
const POP_NUMBER: i32 = 1;

pub struct BarePop {
    load: Load,
    socket: TcpStream,
    replies: Frames,
}

impl BarePop {
    pub fn start(load: &Load) -> Result<Self> {
        let socket = wire::connect(&wire::locate(&load.name_server, &load.topic)?.0)?;
        Ok(Self { load: load.clone(), replies: Frames::new(socket.try_clone()?), socket })
    }
}

impl Driver for BarePop {
    fn round(&mut self, length: Duration) -> Result<Round> {
        let pop = Pop {
            group: new_group()?,
            topic: self.load.topic.clone(),
            queue_id: -1,
            max_messages: 32,
            invisible_time: 60_000,
            expression_type: expression_type::TAG.into(),
            expression: "*".into(),
            ..Pop::default()
        };
        let (mut request, mut out) = (pop.to_request(), Vec::new());
        request.header.opaque = POP_NUMBER;
        let (mut unanswered, mut popped) = (self.load.in_flight.unwrap_or(1), 0);
        (0..unanswered).for_each(|_| request.encode(&mut out));
        let watch = Stopwatch::start();
        while unanswered > 0 {
            self.socket.write_all(&std::mem::take(&mut out))?;
            self.replies.read(|frame| {
                let frame = Frame::decode(frame.to_vec().into())?;
                unanswered -= 1;
                if frame.header.opaque != POP_NUMBER {
                    return Ok(parse_reply::<BatchAck>(&frame)?);
                }
                if watch.began.elapsed() < length && popped < self.load.backlog {
                    request.encode(&mut out);
                    unanswered += 1;
                }
                // A pop finds nothing while another has the queues locked.
                if let Ok(reply) = parse_reply::<Pop>(&frame) {
                    let info = PopInfo::parse(&reply)?;
                    acknowledgement(&pop, &reply, &info).to_request().encode(&mut out);
                    (unanswered, popped) = (unanswered + 1, popped + info.listed().count() as u64);
                }
                Ok(())
            })?;
        }
        Ok(watch.stop(popped))
    }
}

fn acknowledgement(pop: &Pop, reply: &PopReply, info: &PopInfo) -> BatchAck {
    let mut queues = BTreeMap::<_, u64>::new();
    for (source, queue_id, offset) in info.listed() {
        let start = info.start(source, queue_id).unwrap_or(offset);
        *queues.entry((source, queue_id, start)).or_default() |= 1 << (offset - start);
    }
    let acks = queues.into_iter().map(|((source, queue_id, start), bits)| AckRange {
        group: pop.group.clone(),
        topic: pop.topic.clone(),
        source: (source as u8).to_string(),
        start,
        queue_id,
        revive_queue: reply.revive_queue,
        pop_time: reply.pop_time,
        invisible_time: reply.invisible_time,
        bits: STANDARD.encode(bits.to_le_bytes()),
    });
    let broker_name = wire::BROKER.to_owned();
    BatchAck { broker_name: broker_name.clone(), batch: AckBatch { broker_name, acks: acks.collect() } }
}
