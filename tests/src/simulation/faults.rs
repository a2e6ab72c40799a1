//! The faults that a seed can pick.

use std::time::Duration;

use liftmq_nameserver_mock::{Fault as RequestFault, RequestKind};
use liftmq_remoting::grpc::status;
use rand::Rng;
use rand::rngs::StdRng;

use super::plan::{Plan, SECOND, Style, span};
use crate::history::schedule::{pick, request_fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "that is what RocketMQ calls it")]
pub(super) enum Server {
    Broker(usize),
    NameServer(usize),
    Proxy(usize),
}

/// The producer, or one of the consumers' processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Client {
    Producer,
    Member(usize),
}

/// Each lasts until its round ends. Brokers and members are named by their index.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    Kill(Server),
    Freeze(Server),
    Disconnect(Server),
    /// `None` stands for every client, or every server.
    Partition(Option<Client>, Option<Server>),
    HalfOpen(Option<Client>, Server),
    Requests(Server, RequestFault),
    LostNotices(usize),
    /// The broker gets another address, and the connections to its old one stay open and silent.
    Move(usize),
    /// The master dies, and its successor lacks this many messages of each queue.
    Election(usize, usize),
    ExpireLocks(usize),
    /// The broker drops its messages, read or not.
    Expire(usize),
    /// The consumers fall far behind on one of the broker's queues, which it then drops.
    ExpireBacklog(usize),
    /// The topics have one queue on the broker.
    Shrink(usize),
    /// The topics are deleted, and made again with this many messages at once.
    Recreate(u64),
    StaleRoutes(usize),
    ForgottenRoutes(usize),
    KillMember(usize),
    StopMember(usize),
    /// The proxy asks its clients for new connections.
    Reconnect(usize),
    /// Nothing is sent.
    Idle,
}

/// Faults that strike together, last for `hold`, and are followed by `rest`.
#[derive(Clone, Debug)]
pub(super) struct Round {
    pub faults: Vec<Fault>,
    pub hold: Duration,
    pub rest: Duration,
}

/// What stays dead while liveness is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Casualty {
    None,
    Killed(Server),
    Frozen(Server),
    AllNameServers { is_frozen: bool },
}

pub(super) fn schedule(plan: &mut Plan, dice: &mut StdRng) {
    if plan.style != Style::Broadcast && !plan.is_grpc() && dice.random_bool(0.15) {
        let broker = Server::Broker(dice.random_range(0..plan.brokers));
        let fault = Fault::Requests(broker, request_fault(dice, 12_000).on(RequestKind::CommitOffset));
        plan.start_fault =
            Some(Round { faults: vec![fault], hold: span(dice, 500, 15_000), rest: Duration::ZERO });
    }
    for _ in 0..dice.random_range(1..=3) {
        // From below the shortest time-out to beyond the longest, which is a member's 120 s.
        let longest = if dice.random_bool(0.2) { 150_000 } else { 15_000 };
        let (hold, rest) = (span(dice, 100, longest), span(dice, 10, 3_000));
        let faults = match dice.random_range(0..24) {
            0 | 1 => vec![Fault::Recreate(pick(dice, &[0, 30, 300]))],
            2 if !plan.is_leased() => vec![Fault::ExpireBacklog(dice.random_range(0..plan.brokers))],
            3 => {
                let lost = pick(dice, &[0, 1, 20]);
                (0..plan.brokers).map(|broker| Fault::Election(broker, lost)).collect()
            }
            _ => (0..dice.random_range(1..=3)).map(|_| fault(plan, dice)).collect(),
        };
        plan.rounds.push(Round { faults, hold, rest });
    }
    if plan.is_uniform {
        let faults = (0..plan.brokers).map(|broker| Fault::Kill(Server::Broker(broker))).collect();
        plan.rounds.push(Round { faults, hold: span(dice, 1_000, 8_000), rest: Duration::ZERO });
    }
    let server = server(plan, dice);
    let can_spare = match server {
        // A proxy chooses the broker, so no send can be steered clear of a dead one.
        Server::Broker(_) => plan.brokers > 1 && !plan.is_grpc(),
        Server::NameServer(_) => true,
        Server::Proxy(_) => plan.proxies > 1,
    };
    plan.casualty = match dice.random_range(0..50) {
        0 => {
            plan.rounds.push(Round { faults: vec![Fault::Idle], hold: 660 * SECOND, rest: Duration::ZERO });
            Casualty::AllNameServers { is_frozen: dice.random() }
        }
        1..13 if can_spare => Casualty::Killed(server),
        13..25 if can_spare => Casualty::Frozen(server),
        _ => Casualty::None,
    };
}

fn server(plan: &Plan, dice: &mut StdRng) -> Server {
    if plan.is_grpc() && dice.random_bool(0.6) {
        return Server::Proxy(dice.random_range(0..plan.proxies));
    }
    match dice.random_bool(0.75) {
        true => Server::Broker(dice.random_range(0..plan.brokers)),
        false => Server::NameServer(dice.random_range(0..2)),
    }
}

/// Like [`request_fault`], with a proxy's status codes.
fn call_fault(dice: &mut StdRng) -> RequestFault {
    let refusals =
        [status::TOO_MANY_REQUESTS, status::INTERNAL_SERVER_ERROR, status::FORBIDDEN, status::UNKNOWN_CLIENT];
    let faults = [
        RequestFault::error(pick(dice, &refusals), "injected"),
        RequestFault::reply_code(status::PROXY_TIMEOUT),
        RequestFault::latency(span(dice, 10, 12_000)),
        RequestFault::late_reply(span(dice, 10, 12_000)),
        RequestFault::lose_request(),
        RequestFault::lose_reply(),
        RequestFault::disconnect(),
        RequestFault::cut_reply(),
    ];
    pick(dice, &faults).times(pick(dice, &[1, 3, 10, usize::MAX]))
}

fn fault(plan: &Plan, dice: &mut StdRng) -> Fault {
    use RequestKind::*;
    let (server, broker) = (server(plan, dice), dice.random_range(0..plan.brokers));
    let (name_server, member) = (dice.random_range(0..2), dice.random_range(0..plan.members));
    let client = pick(dice, &[None, Some(Client::Producer), Some(Client::Member(member))]);
    if let Server::Proxy(proxy) = server {
        let kinds =
            [Send, Send, Pop, Pop, Ack, ChangeInvisibleTime, Route, Heartbeat, Telemetry, EndTransaction];
        return match dice.random_range(0..16) {
            0..3 => Fault::Kill(server),
            3..5 => Fault::Freeze(server),
            5 => Fault::Disconnect(server),
            6..8 => Fault::Partition(client, dice.random_bool(0.7).then_some(server)),
            8..10 => Fault::HalfOpen(client, server),
            10 => Fault::Reconnect(proxy),
            11 => Fault::Requests(server, call_fault(dice)),
            _ => Fault::Requests(server, call_fault(dice).on(pick(dice, &kinds))),
        };
    }
    match dice.random_range(0..34) {
        0..4 => Fault::Kill(server),
        4..7 => Fault::Freeze(server),
        7 => Fault::Disconnect(server),
        8..11 => Fault::Partition(client, dice.random_bool(0.7).then_some(server)),
        11..13 => Fault::HalfOpen(client, server),
        13 => Fault::Move(broker),
        14..16 => Fault::Election(broker, pick(dice, &[0, 1, 20])),
        16 => Fault::ExpireLocks(broker),
        17 => Fault::Expire(broker),
        18 => Fault::Shrink(broker),
        19 => Fault::StaleRoutes(name_server),
        20 => Fault::ForgottenRoutes(name_server),
        21 => Fault::KillMember(member),
        22 => Fault::StopMember(member),
        23 => Fault::LostNotices(broker),
        24 => Fault::Requests(
            Server::Broker(broker),
            RequestFault::flush_timeout().times(dice.random_range(1..9)),
        ),
        25 | 26 => Fault::Requests(server, request_fault(dice, 12_000)),
        _ => {
            let kinds = [
                Send,
                Send,
                Send,
                Pull,
                Pull,
                SendBack,
                CommitOffset,
                QueryOffset,
                FindOffset,
                Heartbeat,
                Unregister,
                Members,
                Lock,
                Unlock,
                EndTransaction,
                Pop,
                Ack,
            ];
            Fault::Requests(Server::Broker(broker), request_fault(dice, 12_000).on(pick(dice, &kinds)))
        }
    }
}
