//! All that a seed decides before a run: the cluster, the network, the load and the clients' settings.

use std::time::Duration;

use liftmq::Compression;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::faults::{self, Casualty, Round};
use crate::history::schedule::pick;

pub(super) const SECOND: Duration = Duration::from_secs(1);

/// The seeds from here on run over gRPC.
const FIRST_GRPC_SEED: u64 = 1_000_000;

#[derive(Clone, Debug)]
pub struct Plan {
    /// With any, the clients speak gRPC.
    pub(super) proxies: usize,
    /// Over gRPC, the one type of message that the plain topic takes.
    pub(super) plain_type: &'static str,
    pub(super) brokers: usize,
    pub(super) has_replicas: bool,
    pub(super) queues_per_broker: u32,
    pub(super) round_trip: Duration,
    pub(super) bytes_per_second: u64,
    /// Messages a second.
    pub(super) rate: f64,
    /// One message in this many has an order key.
    pub(super) ordered_every: u64,
    /// Every send is a plain one. Sends of other kinds can succeed in between, and so hide a livelock.
    pub(super) is_uniform: bool,
    pub(super) style: Style,
    pub(super) order: Order,
    pub(super) members: usize,
    pub(super) handler_time: Duration,
    pub(super) declares_topics: bool,
    /// The groups start at the end of topics that hold old messages, and this befalls their first commits.
    pub(super) start_fault: Option<Round>,
    /// `None` for the defaults.
    pub(super) settings: Option<Settings>,
    pub(super) rounds: Vec<Round>,
    pub(super) casualty: Casualty,
}

/// Who reads the plain topic. The ordered one has an orderly consumer: a POP one, or else a push one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    Push,
    Batches,
    Broadcast,
    Pull { commits_each: bool },
    PopHandler,
    PopReceive,
}

/// What the ordered topic's consumer keeps in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Queues,
    Keys,
    /// With batches that wait to fill, and a retry policy.
    KeysInBatches,
}

impl Style {
    pub fn is_pop(self) -> bool {
        matches!(self, Self::PopHandler | Self::PopReceive)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub request_timeout: Duration,
    pub heartbeat_interval: Duration,
    pub route_refresh_interval: Duration,
    pub rebalance_interval: Duration,
    pub timeout: Duration,
    pub attempt_timeout: Option<Duration>,
    pub max_retries: u32,
    pub retry_unknown: bool,
    pub batching: bool,
    pub max_batch_messages: usize,
    pub max_pending_messages: usize,
    pub compression: Compression,
    pub commit_interval: Duration,
    pub max_buffered_bytes: usize,
    pub concurrency: usize,
    pub retry_delay: Duration,
    pub lock_lease: Duration,
    pub invisible_time: Duration,
}

impl Settings {
    /// What the checks assume of a client that was given none.
    const DEFAULTS: Self = Self {
        request_timeout: Duration::from_secs(3),
        heartbeat_interval: Duration::from_secs(30),
        route_refresh_interval: Duration::from_secs(30),
        rebalance_interval: Duration::from_secs(20),
        timeout: Duration::from_secs(3),
        attempt_timeout: None,
        max_retries: 2,
        retry_unknown: true,
        batching: true,
        max_batch_messages: 1024,
        max_pending_messages: 16_384,
        compression: Compression::Zlib,
        commit_interval: SECOND,
        max_buffered_bytes: 32 << 20,
        concurrency: 20,
        retry_delay: SECOND,
        lock_lease: Duration::from_secs(30),
        invisible_time: Duration::from_secs(60),
    };

    /// Time limits leave room for a few round trips, as anyone's would.
    fn random(dice: &mut StdRng, round_trip: Duration) -> Self {
        let limit = |dice: &mut StdRng, most| span(dice, 300, most) + 4 * round_trip;
        Self {
            request_timeout: limit(dice, 8_000),
            heartbeat_interval: span(dice, 3_000, 50_000),
            route_refresh_interval: span(dice, 3_000, 40_000),
            rebalance_interval: span(dice, 3_000, 40_000),
            timeout: limit(dice, 12_000),
            attempt_timeout: dice.random_bool(0.2).then(|| limit(dice, 3_000)),
            max_retries: pick(dice, &[0, 1, 2, 5]),
            retry_unknown: dice.random_bool(0.7),
            batching: dice.random_bool(0.7),
            max_batch_messages: pick(dice, &[16, 128, 1024]),
            max_pending_messages: pick(dice, &[1_024, 16_384]),
            compression: pick(
                dice,
                &[Compression::None, Compression::Zlib, Compression::Lz4, Compression::Zstd],
            ),
            commit_interval: span(dice, 50, 30_000),
            max_buffered_bytes: pick(dice, &[64 << 10, 1 << 20, 32 << 20]),
            concurrency: pick(dice, &[1, 4, 20]),
            retry_delay: span(dice, 10, 1_000),
            lock_lease: span(dice, 5_000, 30_000),
            invisible_time: span(dice, 5_000, 60_000),
        }
    }
}

/// Between two numbers of milliseconds, with every order of magnitude as likely as the next.
pub(super) fn span(dice: &mut StdRng, least: u64, most: u64) -> Duration {
    Duration::from_millis((least as f64 * (most as f64 / least as f64).powf(dice.random())) as u64)
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let dice = &mut StdRng::seed_from_u64(seed);
        let round_trip =
            Duration::from_millis(if dice.random_bool(0.1) { 0 } else { dice.random_range(0..=300) });
        let mut settings = dice.random_bool(0.5).then(|| Settings::random(dice, round_trip));
        let is_grpc = seed >= FIRST_GRPC_SEED;
        if let Some(settings) = settings.as_mut().filter(|_| is_grpc) {
            settings.compression = pick(dice, &[Compression::None, Compression::Zlib]);
            settings.invisible_time = settings.invisible_time.max(10 * SECOND);
        }
        let pull = Style::Pull { commits_each: dice.random_bool(0.3) };
        let styles = [Style::Push, Style::Push, Style::Push, Style::Batches, Style::Broadcast, pull, pull];
        let style = if is_grpc {
            pick(dice, &[Style::Push, Style::Batches, Style::PopHandler, Style::PopReceive])
        } else if dice.random_bool(0.2) {
            pick(dice, &[Style::PopHandler, Style::PopReceive])
        } else {
            pick(dice, &styles)
        };
        // Most runs are light, so that there can be many.
        let rate = 2.0 * 200_f64.powf(dice.random::<f64>().powi(6));
        // A queue takes one batch of ordered messages a round trip, and an ordered POP one message.
        let batch = match settings.unwrap_or(Settings::DEFAULTS) {
            settings if settings.batching && !style.is_pop() && !is_grpc => settings.max_batch_messages,
            _ => 1,
        };
        let least_gap = rate * round_trip.as_secs_f64() * 4.0 / batch as f64;
        let mut plan = Self {
            proxies: if is_grpc { pick(dice, &[1, 2]) } else { 0 },
            plain_type: ["NORMAL", "NORMAL", "TRANSACTION", "NORMAL", "DELAY"][(seed % 5) as usize],
            brokers: pick(dice, &[1, 2, 2, 2, 3]),
            has_replicas: dice.random_bool(0.4),
            queues_per_broker: pick(dice, &[1, 1, 2, 3]),
            round_trip,
            bytes_per_second: pick(dice, &[100_000, 1_000_000, 100_000_000]) + rate as u64 * 5_000,
            rate,
            ordered_every: (least_gap.ceil() as u64).max(4),
            is_uniform: seed % 8 == 1,
            style,
            order: [Order::Queues, Order::Keys, Order::KeysInBatches][(seed % 3) as usize],
            members: pick(dice, &[1, 2]),
            handler_time: if dice.random_bool(0.3) { span(dice, 1, 30) } else { Duration::ZERO },
            declares_topics: dice.random_bool(0.5),
            start_fault: None,
            settings,
            rounds: Vec::new(),
            casualty: Casualty::None,
        };
        faults::schedule(&mut plan, dice);
        plan
    }

    pub(super) fn is_grpc(&self) -> bool {
        self.proxies > 0
    }

    /// Whether messages are popped, so that no member has a position.
    pub(super) fn is_leased(&self) -> bool {
        self.style.is_pop() || self.is_grpc()
    }

    pub(super) fn settings(&self) -> Settings {
        self.settings.unwrap_or(Settings::DEFAULTS)
    }
}
