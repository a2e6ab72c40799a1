//! The calls that await a reply. Whatever takes one out of the table ends it, so it ends once.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::node::Node;
use crate::presence::{self, View};
use crate::{Envelope, Origin};

/// A call that has no reply yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitingCall {
    /// The request's id.
    pub id: String,
    /// The request's type.
    pub message_type: String,
    /// The service that it was sent to.
    pub service: String,
    /// The node that has it, after any forwarding.
    pub node: String,
    /// Its trace's id.
    pub trace_id: String,
    /// How long ago it was sent.
    pub waited: Duration,
}

struct Entry {
    message_type: &'static str,
    service: String,
    trace_id: String,
    is_send: bool,
    since: Instant,
    holder: Origin,
    hops: u8,
    answer: oneshot::Sender<Result<Envelope>>,
}

pub(crate) struct WaitingCalls {
    /// By the request's id. None once the node has halted.
    entries: Mutex<Option<HashMap<String, Entry>>>,
    limit: usize,
}

/// A call's place in the table, which it leaves when dropped.
pub(super) struct Place<'a> {
    table: &'a WaitingCalls,
    id: &'a str,
    answer: oneshot::Receiver<Result<Envelope>>,
}

impl WaitingCalls {
    pub fn new(limit: usize) -> Self {
        Self { entries: Mutex::new(Some(HashMap::new())), limit }
    }

    pub fn close(&self) {
        self.entries.lock().take();
    }

    pub(super) fn list(&self) -> Vec<WaitingCall> {
        let describe = |(id, entry): (&String, &Entry)| WaitingCall {
            id: id.clone(),
            message_type: entry.message_type.to_owned(),
            service: entry.service.clone(),
            node: entry.holder.node.clone(),
            trace_id: entry.trace_id.clone(),
            waited: entry.since.elapsed(),
        };
        let entries = self.entries.lock();
        let mut calls: Vec<_> =
            entries.iter().flatten().filter(|(_, entry)| !entry.is_send).map(describe).collect();
        calls.sort_by_key(|call| std::cmp::Reverse(call.waited));
        calls
    }
}

impl Place<'_> {
    pub async fn answer(&mut self) -> Result<Envelope> {
        (&mut self.answer).await.unwrap_or_else(|_| Err(Error::shut_down()))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(entries) = &mut *self.table.entries.lock() {
            entries.remove(self.id);
        }
    }
}

pub(super) fn enter<'a>(
    node: &'a Node,
    message_type: &'static str,
    request: &'a Envelope,
    holder: &Origin,
) -> Result<Place<'a>> {
    let (sender, answer) = oneshot::channel();
    let entry = Entry {
        message_type,
        service: request.target().to_owned(),
        trace_id: request.trace().id().to_owned(),
        is_send: request.one_way,
        since: Instant::now(),
        holder: holder.clone(),
        hops: 0,
        answer: sender,
    };
    let table = &node.waiting;
    match &mut *table.entries.lock() {
        None => return Err(Error::shut_down()),
        Some(entries) if entries.len() >= table.limit => {
            let text = format!("{} calls and sends are under way, which is `max_waiting_calls`", table.limit);
            return Err(Error::new(ErrorKind::Full, text));
        }
        // Checked under the lock, so that a death falls either before this or after the insertion.
        Some(_) if has_lost(node, &node.presence.view(), holder) => return Err(loss(node, holder)),
        Some(entries) => entries.insert(request.id.clone(), entry),
    };
    Ok(Place { table, id: &request.id, answer })
}

/// Takes a reply, or word of a forward. One that nobody awaits is late or a repeat.
pub(super) fn settle(node: &Node, reply: Envelope) {
    let mut entries = node.waiting.entries.lock();
    let Some(entries) = entries.as_mut() else { return };
    let Some(entry) = entries.get_mut(&reply.id) else {
        return tracing::debug!(target: "liftmq_bus", id = reply.id, "dropped a reply that nobody awaits");
    };
    let (id, answer) = match &reply.forwarded_to {
        None => (reply.id.clone(), Ok(reply)),
        Some(_) if reply.hops <= entry.hops => return,
        Some(holder) if has_lost(node, &node.presence.view(), holder) => {
            (reply.id.clone(), Err(loss(node, holder)))
        }
        Some(holder) => return (entry.holder, entry.hops) = (holder.clone(), reply.hops),
    };
    if let Some(entry) = entries.remove(&id) {
        let _ = entry.answer.send(answer);
    }
}

pub(crate) fn fail_calls_to_the_gone(node: &Node, view: &View) {
    if let Some(entries) = &mut *node.waiting.entries.lock() {
        for (_, entry) in entries.extract_if(|_, entry| has_lost(node, view, &entry.holder)) {
            let _ = entry.answer.send(Err(loss(node, &entry.holder)));
        }
    }
}

/// A node serves its own calls whatever the brokers do.
fn has_lost(node: &Node, view: &View, holder: &Origin) -> bool {
    holder.run != node.me.run && view.is_gone(holder)
}

fn loss(node: &Node, holder: &Origin) -> Error {
    match presence::is_cut_off(node) {
        true => presence::cut_off(node).context(format_args!("lost touch with node {}", holder.node)),
        false => {
            Error::new(ErrorKind::NodeDied, format!("node {} died or left before it replied", holder.node))
        }
    }
}
