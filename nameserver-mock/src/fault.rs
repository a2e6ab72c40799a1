use std::time::Duration;

use bytes::Bytes;
use liftmq_remoting::protocol::{Frame, code};

use crate::{Request, RequestKind};

pub(crate) const REORDER_WAIT: Duration = Duration::from_secs(1);
pub(crate) const SPLIT_BYTES: usize = 1024;

/// Something that goes wrong with a request, for [`inject`](crate::MockServer::inject) and
/// [`intercept`](crate::MockCluster::intercept).
///
/// It meets every request from clients until [`on`](Self::on), [`topic`](Self::topic) or
/// [`times`](Self::times) narrows it.
///
/// ```
/// use liftmq_nameserver_mock::{Fault, RequestKind};
///
/// let stored_in_secret = Fault::lose_reply().on(RequestKind::Send).topic("orders").times(1);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    pub(crate) effect: Effect,
    kind: Option<RequestKind>,
    topic: Option<String>,
    remaining: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Answer(Frame),
    Delay(Duration),
    Lose,
    Disconnect,
    Reply(ReplyFault),
}

/// What happens to the reply of a request that was served.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReplyFault {
    Code(i32),
    Lose,
    Delay(Duration),
    Reorder,
    Split,
    Cut,
}

impl Fault {
    fn new(effect: Effect) -> Self {
        Self { effect, kind: None, topic: None, remaining: None }
    }

    /// Refuses the request with one of RocketMQ's response codes. A proxy answers with the status that
    /// it would give for that code, or with the code itself if it is a gRPC status such as 42900.
    pub fn error(code: i32, remark: impl Into<String>) -> Self {
        Self::new(Effect::Answer(Frame::failure(code, remark)))
    }

    /// Refuses the request as an overloaded broker does.
    pub fn busy() -> Self {
        Self::error(code::SYSTEM_BUSY, "[TIMEOUT_CLEAN_QUEUE]broker busy, start flow control for a while")
    }

    /// Does not serve the request, and answers with this code, header fields and body.
    pub fn answer(code: i32, fields: &[(&str, &str)], body: impl Into<Bytes>) -> Self {
        let mut frame = Frame { body: body.into(), ..Frame::new(code) };
        frame.header.fields = fields.iter().copied().collect();
        Self::new(Effect::Answer(frame))
    }

    /// Serves the request, and puts this code in the reply if it succeeded.
    pub fn reply_code(code: i32) -> Self {
        Self::new(Effect::Reply(ReplyFault::Code(code)))
    }

    /// Stores a send, and replies that flushing it to disk timed out.
    pub fn flush_timeout() -> Self {
        Self::reply_code(code::FLUSH_DISK_TIMEOUT).on(RequestKind::Send)
    }

    /// Waits before serving the request. Others overtake it.
    pub fn latency(delay: Duration) -> Self {
        Self::new(Effect::Delay(delay))
    }

    /// Neither serves nor answers the request.
    pub fn lose_request() -> Self {
        Self::new(Effect::Lose)
    }

    /// Keeps members from hearing that their group has changed.
    pub fn lose_rebalance_notice() -> Self {
        Self::lose_request().on(RequestKind::RebalanceNotice)
    }

    /// Closes the connection instead of serving the request.
    pub fn disconnect() -> Self {
        Self::new(Effect::Disconnect)
    }

    /// Serves the request, and never answers.
    pub fn lose_reply() -> Self {
        Self::new(Effect::Reply(ReplyFault::Lose))
    }

    /// Serves the request at once, and answers late.
    pub fn late_reply(delay: Duration) -> Self {
        Self::new(Effect::Reply(ReplyFault::Delay(delay)))
    }

    /// Holds the reply until the connection's next reply has overtaken it, for at most a second.
    pub fn reorder_reply() -> Self {
        Self::new(Effect::Reply(ReplyFault::Reorder))
    }

    /// Writes the reply's first kibibyte three bytes at a time.
    pub fn split_reply() -> Self {
        Self::new(Effect::Reply(ReplyFault::Split))
    }

    /// Serves the request, and closes the connection partway through the reply.
    pub fn cut_reply() -> Self {
        Self::new(Effect::Reply(ReplyFault::Cut))
    }

    /// Only for this kind of request. A broker's own requests meet only faults that name their
    /// kind, and can be lost, delayed or disconnected.
    pub fn on(self, kind: RequestKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Only for requests with this [topic](Request::topic).
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Only for the next `count` matching requests.
    pub fn times(self, count: usize) -> Self {
        Self { remaining: Some(count), ..self }
    }

    /// The effect on this request, if it has one; that uses the fault once.
    pub(crate) fn strike(&mut self, request: &Request) -> Option<Effect> {
        let kind = request.kind();
        let from_broker = matches!(kind, RequestKind::RebalanceNotice | RequestKind::TransactionCheck);
        let matches = self.kind.map_or(!from_broker, |wanted| wanted == kind)
            && self.topic.as_deref().is_none_or(|topic| request.topic() == Some(topic));
        if !matches || self.is_used_up() {
            return None;
        }
        self.remaining = self.remaining.map(|count| count - 1);
        Some(self.effect.clone())
    }

    pub(crate) fn is_used_up(&self) -> bool {
        self.remaining == Some(0)
    }
}
