//! Seeded schedules of faults.

use std::time::Duration;

use liftmq_nameserver_mock::{Fault as RequestFault, RequestKind};
use liftmq_remoting::protocol::code;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::{BROKER_A, BROKER_B};

pub const BROKERS: [&str; 2] = [BROKER_A, BROKER_B];
pub const NAME_SERVERS: [&str; 2] = ["namesrv-0", "namesrv-1"];
pub const PROXIES: [&str; 2] = ["proxy-0", "proxy-1"];
pub const CONSUMERS: usize = 2;

/// Servers are named by their labels, and consumers by their index.
#[derive(Clone, Debug)]
pub enum Fault {
    /// SIGKILL, and later a restart.
    Kill(&'static str),
    /// SIGSTOP, and later SIGCONT.
    Pause(&'static str),
    /// Its connections are closed.
    Cut(&'static str),
    KillConsumer(usize),
    PauseConsumer(usize),
    /// It shuts down cleanly, and another takes its place later.
    StopConsumer(usize),

    /// Apache only: SIGTERM, and later a restart.
    Stop(&'static str),
    /// Apache only: the proxy carries nothing to or from it.
    Silence(&'static str),

    /// With replication only, as are the next two. It lasts until another master is listed, and longer.
    KillMaster,
    PauseMaster,
    /// Every replica is paused, so that the master stores what it cannot have confirmed.
    LoseQuorum,

    /// Mock only, as are all below: it restarts on another port.
    Move(&'static str),
    ExpireLocks(&'static str),
    StaleRoutes(usize),
    ForgottenRoutes(usize),
    ShuffledRoutes(usize),
    Requests(&'static str, RequestFault),
}

/// Faults that strike together, last for `hold`, and are followed by `rest`.
#[derive(Clone, Debug)]
pub struct Round {
    pub faults: Vec<Fault>,
    pub hold: Duration,
    pub rest: Duration,
}

pub fn pick<T: Clone>(dice: &mut StdRng, choices: &[T]) -> T {
    choices.choose(dice).expect("there is a choice").clone()
}

fn millis(dice: &mut StdRng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(dice.random_range(range))
}

/// Three rounds of up to four faults at once, some longer than a send may take.
pub fn for_mock(seed: u64) -> Vec<Round> {
    let dice = &mut StdRng::seed_from_u64(seed);
    let round = |_| Round {
        faults: (0..dice.random_range(1..=4)).map(|_| mock_fault(dice)).collect(),
        hold: millis(dice, 50..900),
        rest: millis(dice, 0..200),
    };
    (0..3).map(round).collect()
}

fn mock_fault(dice: &mut StdRng) -> Fault {
    let (broker, consumer) = (pick(dice, &BROKERS), dice.random_range(0..CONSUMERS));
    let name_server = dice.random_range(0..NAME_SERVERS.len());
    let server = if dice.random_bool(0.7) { broker } else { NAME_SERVERS[name_server] };
    match dice.random_range(0..24) {
        0 | 1 => Fault::Kill(server),
        2 | 3 => Fault::Pause(server),
        4 => Fault::Cut(server),
        5 => Fault::KillConsumer(consumer),
        6 => Fault::PauseConsumer(consumer),
        7 => Fault::StopConsumer(consumer),
        8 => Fault::Move(broker),
        9 => Fault::ExpireLocks(broker),
        10 => Fault::StaleRoutes(name_server),
        11 => Fault::ForgottenRoutes(name_server),
        12 => Fault::ShuffledRoutes(name_server),
        13 => Fault::Requests(broker, RequestFault::lose_rebalance_notice()),
        14 => Fault::Requests(broker, RequestFault::flush_timeout().times(dice.random_range(1..9))),
        15 => Fault::Requests(server, request_fault(dice, 900)),
        _ => {
            use RequestKind::*;
            let kinds = [
                Send,
                Send,
                Send,
                Send,
                Pull,
                Pull,
                SendBack,
                CommitOffset,
                QueryOffset,
                Heartbeat,
                Members,
                Lock,
                EndTransaction,
                Pop,
                Ack,
            ];
            Fault::Requests(broker, request_fault(dice, 900).on(pick(dice, &kinds)))
        }
    }
}

pub fn request_fault(dice: &mut StdRng, longest_delay_millis: u64) -> RequestFault {
    let refusals = [
        code::SYSTEM_ERROR,
        code::SERVICE_NOT_AVAILABLE,
        code::TOPIC_NOT_EXIST,
        code::NO_PERMISSION,
        code::GO_AWAY,
    ];
    let faults = [
        RequestFault::busy(),
        RequestFault::error(pick(dice, &refusals), "injected"),
        RequestFault::reply_code(code::SYSTEM_ERROR),
        RequestFault::latency(millis(dice, 10..longest_delay_millis)),
        RequestFault::late_reply(millis(dice, 10..longest_delay_millis)),
        RequestFault::lose_request(),
        RequestFault::lose_reply(),
        RequestFault::disconnect(),
        RequestFault::cut_reply(),
        RequestFault::reorder_reply(),
        RequestFault::split_reply(),
    ];
    pick(dice, &faults).times(pick(dice, &[1, 3, 10, usize::MAX]))
}

/// Each fault of a gRPC cluster's, one at a time and in a seeded order. They last up to `longest`.
pub fn for_proxies(seed: u64, longest: Duration) -> Vec<Round> {
    let dice = &mut StdRng::seed_from_u64(seed);
    let mut rounds = vec![
        vec![Fault::Kill(PROXIES[0])],
        vec![Fault::Pause(PROXIES[1])],
        PROXIES.map(Fault::Pause).into(),
        PROXIES.map(Fault::Kill).into(),
        vec![Fault::Kill(pick(dice, &BROKERS))],
        vec![Fault::Pause(pick(dice, &BROKERS))],
    ];
    let of_consumers = [Fault::KillConsumer, Fault::PauseConsumer, Fault::StopConsumer];
    rounds.extend(of_consumers.map(|fault| vec![fault(dice.random_range(0..CONSUMERS))]));
    rounds.shuffle(dice);
    let round =
        |faults| Round { faults, hold: longest.mul_f64(dice.random_range(0.1..1.0)), rest: longest / 2 };
    rounds.into_iter().map(round).collect()
}

/// Each fault of a replicated broker, `times` over. The old master always returns, as a replica.
pub fn for_elections(times: usize) -> Vec<Round> {
    let round =
        |fault| Round { faults: vec![fault], hold: Duration::from_secs(5), rest: Duration::from_secs(6) };
    (0..times).flat_map(|_| [Fault::KillMaster, Fault::PauseMaster, Fault::LoseQuorum].map(round)).collect()
}

/// `tens` times ten faults, one at a time. Each ten has every kind, in its own order. They last up to
/// `longest`, with half of that between them.
pub fn for_apache(seed: u64, tens: usize, longest: Duration) -> Vec<Round> {
    let dice = &mut StdRng::seed_from_u64(seed);
    let mut rounds = Vec::new();
    for ten in 0..tens {
        // A clean stop takes 5.x over ten seconds, so only long schedules have one.
        let end_broker = if ten % 5 == 4 { Fault::Stop } else { Fault::Kill };
        let part_name_server = if ten % 2 == 0 { Fault::Silence } else { Fault::Cut };
        let mut faults = Vec::new();
        faults.extend(
            [end_broker, Fault::Pause, Fault::Cut, Fault::Silence].map(|fault| fault(pick(dice, &BROKERS))),
        );
        faults.extend(
            [Fault::Kill, Fault::Pause, part_name_server].map(|fault| fault(pick(dice, &NAME_SERVERS))),
        );
        let of_consumers = [Fault::KillConsumer, Fault::PauseConsumer, Fault::StopConsumer];
        faults.extend(of_consumers.map(|fault| fault(dice.random_range(0..CONSUMERS))));
        faults.shuffle(dice);
        rounds.extend(faults.into_iter().map(|fault| Round {
            faults: vec![fault],
            hold: longest.mul_f64(dice.random_range(0.1..1.0)),
            rest: longest / 2,
        }));
    }
    rounds
}
