//! What has passed through.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::Frame;
use liftmq_remoting::protocol::batch;
use liftmq_remoting::protocol::command::{Command, SendMessage, Wire};
use liftmq_remoting::protocol::properties::{self, key};
use tokio::time::Instant;

/// One request, from either side, and its reply.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// A broker's name, `name#id` for a replica, or `namesrv@ADDRESS`.
    pub server: String,
    /// Counts the server's connections from 1.
    pub connection: u64,
    pub request: Frame,
    pub at: Instant,
    /// Whether a rule let the request through.
    pub forwarded: bool,
    /// The reply after any edit, even if a rule then delayed or lost it.
    pub reply: Option<Frame>,
    /// When the reply came to the interposer.
    pub replied_at: Option<Instant>,
}

impl Exchange {
    pub fn code(&self) -> i32 {
        self.request.header.code
    }

    pub fn reply_code(&self) -> Option<i32> {
        self.reply.as_ref().map(|reply| reply.header.code)
    }

    /// The request, decoded.
    pub fn command<C: Command>(&self) -> C {
        C::read(&self.request).expect("the request decodes")
    }

    /// The ids of the messages in a single or batched send.
    pub fn message_ids(&self) -> Vec<String> {
        let send = SendMessage::read(&self.request).expect("it is a send");
        let id = |encoded: &[u8]| properties::get(encoded, key::UNIQUE_ID).unwrap_or_default().to_owned();
        if send.batch == Some(true) {
            batch::decode(&send.body)
                .expect("it is a batch")
                .iter()
                .map(|item| id(&item.properties))
                .collect()
        } else {
            vec![id(send.properties.as_bytes())]
        }
    }
}

#[derive(Default)]
pub(super) struct Log {
    entries: BTreeMap<u64, Exchange>,
    next: u64,
}

impl Log {
    pub fn request(&mut self, server: &str, connection: u64, request: &Frame, forwarded: bool) -> u64 {
        let (server, request, at) = (server.into(), request.clone(), Instant::now());
        self.next += 1;
        let exchange = Exchange { server, connection, request, at, forwarded, reply: None, replied_at: None };
        self.entries.insert(self.next, exchange);
        self.next
    }

    pub fn reply(&mut self, entry: u64, reply: &Frame) {
        if let Some(exchange) = self.entries.get_mut(&entry) {
            (exchange.reply, exchange.replied_at) = (Some(reply.clone()), Some(Instant::now()));
        }
    }

    pub fn select(&self, server: Option<&str>, codes: impl IntoIterator<Item = i32>) -> Vec<Exchange> {
        let codes: Vec<_> = codes.into_iter().collect();
        let is_wanted = |exchange: &&Exchange| {
            server.is_none_or(|server| exchange.server == server)
                && (codes.is_empty() || codes.contains(&exchange.code()))
        };
        self.entries.values().filter(is_wanted).cloned().collect()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}
