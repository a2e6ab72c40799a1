//! A name server and broker in one that stores nothing, so that the client is the bottleneck.
//!
//! It counts and acknowledges sends, and answers every pull with a full reply. Replies have JSON
//! headers, as a stock 5.x broker's do. A topic's name gives its shape: see [`topic`].

mod tls;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use bytes::BufMut;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Encoding, Frame, Header, MessageQueue, RecordParts, code, names, version};

pub use self::tls::{certificate, connect_securely};
use crate::shape::Shape;
use crate::wire::{BROKER, Frames, STAMP};
const OFFSET_ID: &[u8] = b"7F00000100002A9F0000000000001F40,";
/// A broker's default caps on one pull.
const PULL_CAPS: (usize, usize) = (32, 256 * 1024);
const QUEUE_ID_AT: usize = 12;
const QUEUE_OFFSET_AT: usize = 20;
const BACKLOG: i64 = 1_000_000;

/// The name of a topic with this many queues, whose pulls return messages of this size and shape.
pub fn topic(label: &str, queues: u32, body_size: usize, shape: Shape) -> String {
    format!("{label}-q{queues}-s{body_size}-a{}", u8::from(shape == Shape::App))
}

fn dimension(topic: &str, letter: char) -> Option<usize> {
    topic.split('-').find_map(|part| part.strip_prefix(letter)?.parse().ok())
}

/// Serves on loopback until the process ends, and returns the address.
pub fn start() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let stored = Arc::new(AtomicU64::new(0));
    let advertised = address.clone();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let (address, stored) = (advertised.clone(), stored.clone());
            let session =
                Session { address, stored, client_id: String::new(), pages: HashMap::new(), out: Vec::new() };
            std::thread::spawn(move || session.serve(socket));
        }
    });
    Ok(address)
}

struct Session {
    address: String,
    stored: Arc<AtomicU64>,
    client_id: String,
    /// By topic: one record, which every reply repeats.
    pages: HashMap<String, Vec<u8>>,
    out: Vec<u8>,
}

impl Session {
    fn serve(self, socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        if tls::is_wanted(&socket)? { self.serve_on(tls::accept(socket)?) } else { self.serve_on(socket) }
    }

    fn serve_on(mut self, socket: impl Read + Write) -> Result<()> {
        let mut frames = Frames::new(socket);
        loop {
            frames.read(|frame| self.answer(frame))?;
            frames.socket.write_all(&self.out)?;
            frames.socket.flush()?;
            self.out.clear();
        }
    }

    fn answer(&mut self, frame: &[u8]) -> Result<()> {
        let (header, body_at) = Header::decode(frame)?;
        let body = &frame[body_at..];
        match header.code {
            _ if header.is_response() => {}
            SendMessage::CODE | SendMessage::CODE_V1 | SendMessage::CODE_BATCH => {
                self.acknowledge(&header, body)
            }
            Pull::CODE => self.pull(&header)?,
            _ => {
                let request = Frame { header, body: body.to_vec().into() };
                let mut response = self.manage(&request)?;
                (response.header.encoding, response.header.version) = (Encoding::Json, version::V5_5_0);
                response.header.mark_response(request.header.opaque);
                if !request.header.is_oneway() {
                    response.encode(&mut self.out);
                }
            }
        }
        Ok(())
    }

    fn acknowledge(&mut self, request: &Header, mut body: &[u8]) {
        let is_batch = request.code == SendMessage::CODE_BATCH
            || ["m", "batch"].iter().any(|name| request.fields.get(name) == Some("true"));
        let mut count = usize::from(!is_batch);
        while is_batch && let Some(size) = body.first_chunk().map(|size| u32::from_be_bytes(*size).max(4)) {
            (body, count) = (body.get(size as usize..).unwrap_or_default(), count + 1);
        }
        let offset = self.stored.fetch_add(count as u64, Ordering::Relaxed);
        if !request.is_oneway() {
            self.reply(request, 0, |out| {
                out.extend_from_slice(
                    br#""queueId":"0","TRACE_ON":"true","MSG_REGION":"DefaultRegion","msgId":""#,
                );
                (0..count).for_each(|_| out.extend_from_slice(OFFSET_ID));
                out.pop();
                let _ = write!(out, r#"","queueOffset":"{offset}""#);
            });
        }
    }

    fn pull(&mut self, request: &Header) -> Result<()> {
        let topic = request.fields.get("topic").context("a pull names its topic")?;
        let (queue_id, offset) =
            (request.fields.parse::<i32>("queueId")?, request.fields.parse::<i64>("queueOffset")?);
        let (topic, record) =
            self.pages.remove_entry(topic).unwrap_or_else(|| (topic.to_owned(), record_of(topic)));
        let wanted = request.fields.parse::<u32>("maxMsgNums")? as usize;
        let count = wanted.min(PULL_CAPS.0).min(PULL_CAPS.1 / record.len()).max(1);
        let next = offset + count as i64;
        self.reply(request, count * record.len(), |out| {
            let end = next + BACKLOG;
            let _ = write!(
                out,
                r#""suggestWhichBrokerId":"0","nextBeginOffset":"{next}","maxOffset":"{end}","minOffset":"0""#
            );
        });
        for offset in offset..next {
            let start = self.out.len();
            self.out.extend_from_slice(&record);
            (&mut self.out[start + QUEUE_ID_AT..]).put_i32(queue_id);
            (&mut self.out[start + QUEUE_OFFSET_AT..]).put_i64(offset);
        }
        self.pages.insert(topic, record);
        Ok(())
    }

    /// Writes a successful reply up to its body, by hand, as that is several times cheaper.
    fn reply(&mut self, request: &Header, body_len: usize, fields: impl FnOnce(&mut Vec<u8>)) {
        let (out, opaque) = (&mut self.out, request.opaque);
        let start = out.len();
        out.put_u64(0);
        out.extend_from_slice(br#"{"code":0,"extFields":{"#);
        fields(out);
        let _ = write!(
            out,
            r#"}},"flag":1,"language":"JAVA","opaque":{opaque},"serializeTypeCurrentRPC":"JSON","version":513}}"#
        );
        let header_len = out.len() - start - 8;
        let mut prefix = &mut out[start..];
        prefix.put_u32((4 + header_len + body_len) as u32);
        prefix.put_u32(header_len as u32);
    }

    fn manage(&mut self, request: &Frame) -> Result<Frame> {
        Ok(match request.header.code {
            GetRoute::CODE => self.route(&GetRoute::read(request)?.topic),
            Heartbeat::CODE => {
                // Only the id is read: clients differ in how they spell the rest.
                let body: serde_json::Value = serde_json::from_slice(&request.body)?;
                body["clientID"].as_str().unwrap_or_default().clone_into(&mut self.client_id);
                ().to_response()
            }
            GetMembers::CODE => {
                Json(MemberList { consumer_id_list: vec![self.client_id.clone()] }).to_response()
            }
            QueryOffset::CODE | GetMinOffset::CODE | GetMaxOffset::CODE => {
                OffsetReply { offset: 0 }.to_response()
            }
            // Every message is older than any time, and a queue has no end.
            SearchOffset::CODE => OffsetReply { offset: i64::MAX }.to_response(),
            GetGroupConnections::CODE => Frame::failure(code::CONSUMER_NOT_ONLINE, "the sink has no groups"),
            GetTopicStats::CODE => {
                let range = QueueRange {
                    max_offset: self.stored.load(Ordering::Relaxed) as i64,
                    ..QueueRange::default()
                };
                Json(TopicStats { offset_table: [(MessageQueue::default(), range)].into_iter().collect() })
                    .to_response()
            }
            _ => ().to_response(),
        })
    }

    fn route(&self, topic: &str) -> Frame {
        let Some(queues) = dimension(topic, 'q').filter(|_| !topic.starts_with(names::RETRY_PREFIX)) else {
            return Frame::failure(code::TOPIC_NOT_EXIST, "the sink has no such topic");
        };
        let (broker_name, queues) = (BROKER.to_owned(), queues as i32);
        let queue_data = QueueData {
            broker_name: broker_name.clone(),
            read_queue_nums: queues,
            write_queue_nums: queues,
            perm: perm::READ | perm::WRITE,
            topic_sys_flag: 0,
        };
        let broker_addrs = [(MASTER_ID, self.address.clone())].into();
        let broker_data = BrokerData {
            cluster: "DefaultCluster".into(),
            broker_name,
            broker_addrs,
            ..BrokerData::default()
        };
        Json(TopicRoute {
            queue_datas: vec![queue_data],
            broker_datas: vec![broker_data],
            ..TopicRoute::default()
        })
        .to_response()
    }
}

/// One stored message, as a broker would have it.
pub fn record_of(topic: &str) -> Vec<u8> {
    let body = vec![b'x'; dimension(topic, 's').unwrap_or(1)];
    let own = if dimension(topic, 'a') == Some(1) { Shape::App } else { Shape::Bare }.properties(0);
    let properties = format!("{own}UNIQ_KEY\x017F0000010001251A69D7000000000001\x02{STAMP}");
    let host = ([127, 0, 0, 1], 10911).into();
    let parts = RecordParts {
        topic,
        body: &body,
        properties: properties.as_bytes(),
        born_host: host,
        store_host: host,
        ..RecordParts::default()
    };
    let mut record = Vec::new();
    parts.encode(&mut record);
    record
}
