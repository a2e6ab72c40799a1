//! Rules: which requests are tampered with, and how.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Frame;
use parking_lot::Mutex;

use super::Shared;
use super::relay::Outlet;
use crate::eventually;

type Predicate = Box<dyn Fn(&Frame) -> bool + Send + Sync>;
type Edit = Box<dyn Fn(&Frame, &mut Frame) + Send + Sync>;

pub(super) enum Action {
    Answer(Box<dyn Fn(&Frame) -> Frame + Send + Sync>),
    EditRequest(Box<dyn Fn(&mut Frame) + Send + Sync>),
    EditReply(Edit),
    Request(Fate),
    Reply(Fate),
}

/// What becomes of a frame instead of being passed on at once.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    Lost,
    Delayed(Duration),
    Held,
    Cut,
}

/// Chooses requests. It ends with an action, which puts the rule in force.
///
/// A request gets the oldest rule that matches. Rules also see a broker's requests to the client.
#[must_use = "a rule needs an action"]
pub struct RuleBuilder {
    shared: Arc<Shared>,
    filter: Filter,
    skips: usize,
    times: usize,
}

struct Filter {
    server: Option<String>,
    codes: Vec<i32>,
    predicates: Vec<Predicate>,
}

impl RuleBuilder {
    pub(super) fn new(
        shared: Arc<Shared>,
        server: Option<String>,
        codes: impl IntoIterator<Item = i32>,
    ) -> Self {
        let filter = Filter { server, codes: codes.into_iter().collect(), predicates: Vec::new() };
        Self { shared, filter, skips: 0, times: usize::MAX }
    }

    /// Only the next `count` that match.
    pub fn times(self, count: usize) -> Self {
        Self { times: count, ..self }
    }

    /// Leaves the first `count` that match alone.
    pub fn after(self, count: usize) -> Self {
        Self { skips: count, ..self }
    }

    pub fn when(mut self, predicate: impl Fn(&Frame) -> bool + Send + Sync + 'static) -> Self {
        self.filter.predicates.push(Box::new(predicate));
        self
    }

    /// Only requests whose header names this topic.
    pub fn topic(self, topic: &str) -> Self {
        let topic = topic.to_owned();
        self.when(move |request| {
            ["topic", "b"].iter().any(|key| request.header.fields.get(key) == Some(&topic))
        })
    }

    /// Answers with this code in the server's place.
    pub fn answer(self, code: i32) -> Rule {
        self.answer_with(move |_| Frame::failure(code, "answered by the interposer"))
    }

    pub fn answer_with(self, reply: impl Fn(&Frame) -> Frame + Send + Sync + 'static) -> Rule {
        self.install(Action::Answer(Box::new(reply)))
    }

    /// The server never sees the request, and nobody answers.
    pub fn swallow(self) -> Rule {
        self.install(Action::Request(Fate::Lost))
    }

    pub fn delay_request(self, delay: Duration) -> Rule {
        self.install(Action::Request(Fate::Delayed(delay)))
    }

    /// Keeps requests from the server until the rule is lifted.
    pub fn hold_request(self) -> Rule {
        self.install(Action::Request(Fate::Held))
    }

    /// Closes the connection instead of passing the request on.
    pub fn cut(self) -> Rule {
        self.install(Action::Request(Fate::Cut))
    }

    pub fn edit_request(self, edit: impl Fn(&mut Frame) + Send + Sync + 'static) -> Rule {
        self.install(Action::EditRequest(Box::new(edit)))
    }

    /// The server carries the request out, but the reply never arrives.
    pub fn lose_reply(self) -> Rule {
        self.install(Action::Reply(Fate::Lost))
    }

    pub fn delay_reply(self, delay: Duration) -> Rule {
        self.install(Action::Reply(Fate::Delayed(delay)))
    }

    /// Keeps replies from the client until the rule is lifted.
    pub fn hold_reply(self) -> Rule {
        self.install(Action::Reply(Fate::Held))
    }

    /// The server carries the request out, and the connection closes instead of the reply.
    pub fn cut_reply(self) -> Rule {
        self.install(Action::Reply(Fate::Cut))
    }

    /// `edit` gets the request and the reply, in which addresses are already the interposer's.
    pub fn edit_reply(self, edit: impl Fn(&Frame, &mut Frame) + Send + Sync + 'static) -> Rule {
        self.install(Action::EditReply(Box::new(edit)))
    }

    fn install(self, action: Action) -> Rule {
        let Self { shared, filter, skips, times } = self;
        let state = Mutex::new(State { skips, times, hits: 0, held: Some(Vec::new()) });
        let rule = Rule(Arc::new(Inner { filter, action, state }));
        shared.rules.lock().push(rule.clone());
        rule
    }
}

/// A rule in force. It stays so when dropped.
#[derive(Clone)]
pub struct Rule(Arc<Inner>);

struct Inner {
    filter: Filter,
    action: Action,
    state: Mutex<State>,
}

struct State {
    skips: usize,
    times: usize,
    hits: usize,
    /// `None` once the rule is lifted.
    held: Option<Vec<(Outlet, Frame)>>,
}

impl Rule {
    /// How many requests it has applied to.
    pub fn hits(&self) -> usize {
        self.0.state.lock().hits
    }

    pub async fn await_hits(&self, count: usize) {
        eventually(&format!("the rule applies {count} times"), async || self.hits() >= count).await;
    }

    /// Ends the rule, and passes on what it held, in order.
    pub fn lift(&self) {
        let mut state = self.0.state.lock();
        state.times = 0;
        state.held.take().into_iter().flatten().for_each(|(outlet, frame)| outlet.send(&frame));
    }

    pub(super) fn action(&self) -> &Action {
        &self.0.action
    }

    /// Whether the rule applies to this request, which is then counted.
    pub(super) fn claims(&self, server: &str, request: &Frame) -> bool {
        let Filter { server: only, codes, predicates } = &self.0.filter;
        let matches = only.as_ref().is_none_or(|only| only == server)
            && (codes.is_empty() || codes.contains(&request.header.code))
            && predicates.iter().all(|predicate| predicate(request));
        let mut state = self.0.state.lock();
        if !matches || state.hits >= state.times {
            return false;
        }
        if state.skips > 0 {
            state.skips -= 1;
            return false;
        }
        state.hits += 1;
        true
    }

    pub(super) fn hold(&self, outlet: &Outlet, frame: Frame) {
        match &mut self.0.state.lock().held {
            Some(held) => held.push((outlet.clone(), frame)),
            None => outlet.send(&frame),
        }
    }
}
