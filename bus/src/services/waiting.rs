//! The calls that await a reply. Whatever takes one out of the table ends it, so it ends once.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::model::{Envelope, Error, ErrorKind, Origin, Result, Trace};
use crate::presence::{Presence, View};
use crate::transport::Transport;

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
    service: SmolStr,
    trace: Trace,
    is_send: bool,
    since: Instant,
    holder: Origin,
    hops: u8,
    answer: oneshot::Sender<Result<Envelope>>,
}

pub(crate) struct WaitingCalls {
    transport: Arc<Transport>,
    presence: Arc<Presence>,
    /// By the request's id. None once the node has halted.
    entries: Mutex<Option<FxHashMap<SmolStr, Entry>>>,
}

/// A call's place in the table, which it leaves when dropped.
pub(super) struct Place<'a> {
    table: &'a WaitingCalls,
    id: &'a str,
    answer: oneshot::Receiver<Result<Envelope>>,
    is_answered: bool,
}

impl WaitingCalls {
    pub(super) fn new(transport: &Arc<Transport>, presence: &Arc<Presence>) -> Self {
        Self {
            transport: transport.clone(),
            presence: presence.clone(),
            entries: Mutex::new(Some(FxHashMap::default())),
        }
    }

    pub(super) fn close(&self) {
        self.entries.lock().take();
    }

    pub fn list(&self) -> Vec<WaitingCall> {
        let entries = self.entries.lock();
        let calls =
            entries.iter().flatten().filter(|(_, entry)| !entry.is_send).map(|(id, entry)| WaitingCall {
                id: id.to_string(),
                message_type: entry.message_type.to_owned(),
                service: entry.service.to_string(),
                node: entry.holder.node.to_string(),
                trace_id: entry.trace.id().to_owned(),
                waited: entry.since.elapsed(),
            });
        let mut calls = Vec::from_iter(calls);
        calls.sort_by_key(|call| std::cmp::Reverse(call.waited));
        calls
    }

    pub(super) fn enter<'a>(
        &'a self,
        message_type: &'static str,
        request: &'a Envelope,
        holder: &Origin,
    ) -> Result<Place<'a>> {
        let (sender, answer) = oneshot::channel();
        let entry = Entry {
            message_type,
            service: request.target().into(),
            trace: request.trace().bare(),
            is_send: request.one_way,
            since: Instant::now(),
            holder: holder.clone(),
            hops: 0,
            answer: sender,
        };
        let limit = self.transport.settings.max_waiting_calls;
        match &mut *self.entries.lock() {
            None => return Err(Error::shut_down()),
            Some(entries) if entries.len() >= limit => {
                let text = format!("{limit} calls and sends are under way, which is `max_waiting_calls`");
                return Err(Error::new(ErrorKind::Full, text));
            }
            // Checked under the lock, so that a death falls either before this or after the insertion.
            Some(_) if self.has_lost(&self.presence.view(), holder) => return Err(self.loss(holder)),
            Some(entries) => entries.insert(request.id.clone(), entry),
        };
        Ok(Place { table: self, id: &request.id, answer, is_answered: false })
    }

    /// Takes a reply, or word of a forward. One that nobody awaits is late or a repeat.
    pub(super) fn settle(&self, reply: Envelope) {
        let mut table = self.entries.lock();
        let Some(entry) = table.as_mut().and_then(|entries| entries.get_mut(&reply.id)) else {
            drop(table);
            return tracing::debug!(target: "liftmq_bus", id = reply.id(), "dropped a reply that nobody awaits");
        };
        let loss = match &reply.forwarded_to {
            // A repeated refusal from a node that the call has since passed over.
            None if reply.error.is_some() && reply.hops == 0 && reply.from != entry.holder => return,
            None => None,
            Some(_) if reply.hops <= entry.hops => return,
            Some(holder) if self.has_lost(&self.presence.view(), holder) => Some(self.loss(holder)),
            Some(holder) => return (entry.holder, entry.hops) = (Origin::clone(holder), reply.hops),
        };
        let entry = table.as_mut().and_then(|entries| entries.remove(&reply.id));
        drop(table);
        if let Some(entry) = entry {
            let _ = entry.answer.send(loss.map_or(Ok(reply), Err));
        }
    }

    /// Runs for as long as the node does.
    pub(super) async fn fail_calls_to_the_gone(&self) {
        let mut view = self.presence.view();
        loop {
            if let Some(entries) = &mut *self.entries.lock() {
                for (_, entry) in entries.extract_if(|_, entry| self.has_lost(&view, &entry.holder)) {
                    let _ = entry.answer.send(Err(self.loss(&entry.holder)));
                }
            }
            view = self.presence.view_after(&view).await;
        }
    }

    /// A node serves its own calls whatever the brokers do.
    fn has_lost(&self, view: &View, holder: &Origin) -> bool {
        holder.run != self.transport.me.run && view.is_gone(holder)
    }

    fn loss(&self, holder: &Origin) -> Error {
        match self.presence.is_cut_off() {
            true => self.presence.cut_off().context(format_args!("lost touch with node {}", holder.node)),
            false => Error::new(
                ErrorKind::NodeDied,
                format!("node {} died or left before it replied", holder.node),
            ),
        }
    }
}

impl Place<'_> {
    pub async fn answer(&mut self) -> Result<Envelope> {
        let answer = (&mut self.answer).await;
        self.is_answered = true;
        answer.unwrap_or_else(|_| Err(Error::shut_down()))
    }

    pub fn answer_so_far(&mut self) -> Option<Result<Envelope>> {
        self.answer.try_recv().ok()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if !self.is_answered
            && let Some(entries) = &mut *self.table.entries.lock()
        {
            entries.remove(self.id);
        }
    }
}
