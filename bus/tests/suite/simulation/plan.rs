//! All that a seed decides before a run.

use std::time::Duration;

use liftmq_tests::history::schedule::{pick, request_fault};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub const SECOND: Duration = Duration::from_secs(1);
/// The longest that a fault delays one request.
pub const LONGEST_DELAY: Duration = Duration::from_secs(12);
pub const NAME_SERVERS: usize = 2;

#[derive(Debug)]
pub struct Plan {
    pub brokers: usize,
    pub nodes: usize,
    pub round_trip: Duration,
    pub lease: Duration,
    pub rounds: Vec<Round>,
}

/// Faults that strike together after `rest`, and last for `hold`.
#[derive(Debug)]
pub struct Round {
    pub rest: Duration,
    pub faults: Vec<Fault>,
    pub hold: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Server {
    Broker(usize),
    NameServer(usize),
}

/// Nodes are named by their index. `None` stands for every node, or every server.
#[derive(Debug)]
pub enum Fault {
    Kill(Server),
    Freeze(Server),
    Disconnect(Server),
    Partition(Option<usize>, Option<Server>),
    HalfOpen(Option<usize>, Server),
    Requests(Server, liftmq_nameserver_mock::Fault),
    KillNode(usize),
    StopNode(usize),
    /// A new run of the node starts, amid the round's other faults. One that is running is killed first.
    Restart(usize),
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let dice = &mut StdRng::seed_from_u64(seed);
        let mut plan = Self {
            brokers: pick(dice, &[1, 2, 2, 3]),
            nodes: pick(dice, &[3, 4]),
            round_trip: Duration::from_millis(pick(dice, &[0, 2, 20, 100, 200])),
            lease: pick(dice, &[10, 10, 20]) * SECOND,
            rounds: Vec::new(),
        };
        for _ in 0..dice.random_range(1..=3) {
            // From below every time-out to beyond the longest, which is a group member's 120 s.
            let hold = SECOND
                .mul_f64(pick(dice, &[0.5, 4.0, 4.0, 15.0, 15.0, 40.0, 140.0]) * dice.random_range(0.2..1.0));
            let faults = (0..dice.random_range(1..=3)).map(|_| plan.fault(dice)).collect();
            plan.rounds.push(Round { rest: SECOND.mul_f64(dice.random_range(0.0..5.0)), faults, hold });
        }
        plan
    }

    fn fault(&self, dice: &mut StdRng) -> Fault {
        let server = match dice.random_bool(0.8) {
            true => Server::Broker(dice.random_range(0..self.brokers)),
            false => Server::NameServer(dice.random_range(0..NAME_SERVERS)),
        };
        let (node, is_everyone) = (dice.random_range(0..self.nodes), dice.random_bool(0.3));
        // The first node always stays, so that somebody is there to do the jobs.
        let victim = dice.random_range(1..self.nodes);
        match dice.random_range(0..18) {
            0..3 => Fault::Kill(server),
            3..5 => Fault::Freeze(server),
            5 => Fault::Disconnect(server),
            6..9 => Fault::Partition((!is_everyone).then_some(node), dice.random_bool(0.5).then_some(server)),
            9 => Fault::HalfOpen((!is_everyone).then_some(node), server),
            10..13 => Fault::Requests(server, request_fault(dice, LONGEST_DELAY.as_millis() as u64)),
            13..15 => Fault::KillNode(victim),
            15 => Fault::StopNode(victim),
            _ => Fault::Restart(victim),
        }
    }

    /// A broker that leaves the routes takes its queues along, which moves order keys.
    pub fn moves_keys(&self) -> bool {
        self.rounds.iter().any(|round| {
            let leaves = |fault: &Fault| match fault {
                Fault::Kill(_) => true,
                Fault::Freeze(_) => round.hold > 100 * SECOND,
                _ => false,
            };
            round.faults.iter().any(leaves)
        })
    }
}
