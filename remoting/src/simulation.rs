//! What a client takes from outside its process: connections, the time of day and random numbers.
//!
//! A test can replace them for its own thread. Tokio's paused clock jumps ahead whenever every task
//! waits, also while bytes are on their way through a socket, so servers must then be reached in
//! memory, and the time of day must follow that clock. With a [`seed`] too, a run replays exactly.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::Instant;

use crate::transport::{BoxFuture, Socket};

/// The time of day at which a seeded run begins.
const SEEDED_EPOCH: Duration = Duration::from_secs(1_800_000_000);

/// A connection that is being opened in memory.
pub type Connecting = BoxFuture<'static, io::Result<Box<dyn Socket>>>;

/// Servers that are reached without a socket.
pub trait Network: Send + Sync + 'static {
    /// `None` if `address` is not one of its own.
    fn connect(&self, address: SocketAddr) -> Option<Connecting>;
}

#[derive(Default)]
struct Simulation {
    networks: Vec<Weak<dyn Network>>,
    /// One moment, on tokio's clock and as a time of day.
    origin: Option<(Instant, SystemTime)>,
    random: Option<StdRng>,
}

impl Simulation {
    fn is_running(&self) -> bool {
        self.networks.iter().any(|network| network.strong_count() > 0)
    }
}

thread_local!(static SIMULATION: RefCell<Simulation> = RefCell::default());

/// For as long as `network` lives, this thread's clients reach its addresses in memory, and this
/// thread's time of day follows tokio's clock.
pub fn attach(network: Weak<dyn Network>) {
    SIMULATION.with_borrow_mut(|simulation| {
        simulation.networks.retain(|network| network.strong_count() > 0);
        if simulation.networks.is_empty() {
            let is_seeded = simulation.random.is_some();
            let time = if is_seeded { UNIX_EPOCH + SEEDED_EPOCH } else { SystemTime::now() };
            simulation.origin = Some((Instant::now(), time));
        }
        simulation.networks.push(network);
    });
}

/// Makes this thread's random numbers, process id and time of day the same in every run. Call it
/// on a new thread, before [`attach`].
pub fn seed(seed: u64) {
    SIMULATION.with_borrow_mut(|simulation| simulation.random = Some(StdRng::seed_from_u64(seed)));
}

/// `None` unless an attached network has `address`.
pub fn connect(address: SocketAddr) -> Option<Connecting> {
    // Copied out, as one network may connect through another.
    let networks: Vec<Arc<dyn Network>> =
        SIMULATION.with_borrow(|simulation| simulation.networks.iter().filter_map(Weak::upgrade).collect());
    networks.iter().find_map(|network| network.connect(address))
}

/// Whether this thread has a network in memory, and so probably a paused clock.
pub fn is_running() -> bool {
    SIMULATION.with_borrow(Simulation::is_running)
}

/// Whether this thread runs an application's test, which sleeps through hours and should not pay for
/// the requests of an idle client. A seeded run tests the client itself, so there it is false.
pub fn skips_idle_time() -> bool {
    SIMULATION.with_borrow(|simulation| simulation.is_running() && simulation.random.is_none())
}

pub fn time_of_day() -> SystemTime {
    let origin = SIMULATION.with_borrow(|simulation| simulation.origin.filter(|_| simulation.is_running()));
    origin.map_or_else(SystemTime::now, |(instant, time)| time + instant.elapsed())
}

pub fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    SIMULATION.with_borrow_mut(|simulation| simulation.random.as_mut().map_or_else(rand::random, Rng::random))
}

pub fn process_id() -> u32 {
    if SIMULATION.with_borrow(|simulation| simulation.random.is_some()) { 1 } else { std::process::id() }
}
