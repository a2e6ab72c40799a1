//! Carries faults out, undoes them, and notes how long each may delay the clients after its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq::{Queue, StartFrom};
use liftmq_nameserver_mock::{Fault as RequestFault, MockBroker, MockServer};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::faults::{Casualty, Client, Fault, Round, Server};
use super::load::{Load, PRODUCER_HOST};
use super::member::Member;
use super::network::{Host, Path};
use super::plan::{SECOND, Style};
use super::{TOPICS, World};
use crate::history::workload;

/// A broker lists a member with a half-open connection for 120 s, and looks every 10 s.
const MEMBER_EXPIRY: Duration = Duration::from_secs(130);
const LOCK_EXPIRY: Duration = Duration::from_secs(60);
/// The longest that a fault delays one request.
const LONGEST_DELAY: Duration = Duration::from_secs(12);
/// A long outage has the full rate only for this long before its end, which keeps a run cheap.
const FULL_RATE_FOR: Duration = Duration::from_secs(4);
pub(super) const TRICKLE: f64 = 1.0;

/// What the faults so far may have left behind, by the protocol's own rules.
#[derive(Clone, Copy, Default)]
pub(super) struct Aftermath {
    /// A name server or broker may have said that a topic or a queue does not exist.
    pub may_lack_route: bool,
    pub has_half_open: bool,
    pub has_lost_member: bool,
    /// A request may have been lost on a connection that works, which only its time-out shows.
    pub has_lost_requests: bool,
    pub has_lost_notices: bool,
    pub has_recreated: bool,
    /// A queue's offsets have stood for more than one message, so a reported gap names none for certain.
    pub has_reused_offsets: bool,
    /// Until when a route may be out of date with no sign of it.
    pub stale_until: Option<Instant>,
    /// Until when a queue may be locked by, or allotted to, a member that does not read it.
    pub held_until: Option<Instant>,
}

pub(super) struct Nemesis {
    world: Arc<World>,
    pub load: Load,
    pub members: Vec<Option<Member>>,
    leaving: Vec<JoinHandle<()>>,
    next_host: u8,
    has_blind_member: bool,
    pub aftermath: Aftermath,
}

impl Nemesis {
    pub fn new(world: Arc<World>, load: Load) -> Self {
        let members = (0..world.plan.members).map(|_| None).collect();
        let (leaving, has_blind_member, aftermath) = Default::default();
        Self { world, load, members, leaving, next_host: 1, has_blind_member, aftermath }
    }

    pub fn start_member(&mut self, index: usize) {
        self.members[index].get_or_insert_with(|| {
            self.next_host += 1;
            Member::spawn(&self.world, Host(self.next_host - 1), &self.load.producer)
        });
    }

    pub async fn stop_members(&mut self) {
        self.leaving.extend(self.members.drain(..).flatten().map(Member::stop));
        for task in self.leaving.drain(..) {
            task.await.expect("no member panics");
        }
    }

    fn server(&self, server: Server) -> MockServer {
        match server {
            Server::Broker(index) => MockServer::clone(&self.world.cluster.brokers()[index]),
            Server::NameServer(index) => MockServer::clone(&self.world.cluster.name_servers()[index]),
            Server::Proxy(index) => MockServer::clone(&self.world.cluster.proxies()[index]),
        }
    }

    fn path(&self, client: Option<Client>, server: Option<Server>) -> Path {
        let host = client.map(|client| match client {
            Client::Producer => PRODUCER_HOST,
            Client::Member(index) => self.members[index].as_ref().map_or(Host(u8::MAX), |member| member.host),
        });
        Path { host, port: server.map(|server| self.server(server).address().port()) }
    }

    pub async fn play(&mut self, round: &Round) {
        let rate = self.world.plan.rate;
        for fault in &round.faults {
            self.strike(fault).await;
        }
        if matches!(round.faults[..], [Fault::Idle]) {
            return tokio::time::sleep(round.hold).await;
        }
        self.load.offer(TRICKLE, round.hold.saturating_sub(FULL_RATE_FOR)).await;
        self.load.offer(rate, round.hold.min(FULL_RATE_FOR)).await;
        self.heal(&round.faults);
        self.load.offer(rate, round.rest).await;
    }

    pub async fn strike(&mut self, fault: &Fault) {
        let world = self.world.clone();
        let (cluster, network) = (&world.cluster, &world.network);
        let broker = |index: usize| &cluster.brokers()[index];
        world.journal.lock().trace(format_args!("FAULT {fault:?}"));
        match *fault {
            Fault::Kill(server) => {
                // A member that starts now gets routes without this broker, and has no reason to doubt them.
                self.has_blind_member |= self.members.iter().flatten().any(|member| !member.has_started());
                self.server(server).stop();
            }
            Fault::Freeze(server) => self.server(server).silence(),
            Fault::Disconnect(server) => self.server(server).disconnect_clients(),
            Fault::Partition(client, server) => network.partition(self.path(client, server)),
            Fault::HalfOpen(client, server) => network.sever(self.path(client, Some(server))),
            Fault::Requests(server, ref fault) => self.server(server).inject(fault.clone()),
            Fault::LostNotices(index) => broker(index).inject(RequestFault::lose_rebalance_notice()),
            Fault::Move(index) if broker(index).is_running() => {
                network.sever(self.path(None, Some(Server::Broker(index))));
                broker(index).move_to_new_port().expect("a port is free");
            }
            Fault::Election(index, _) => broker(index).stop(),
            Fault::ExpireLocks(index) => broker(index).expire_locks(),
            Fault::Expire(index) => self.expire(broker(index)),
            Fault::ExpireBacklog(index) => {
                *world.handler_time.lock() = SECOND / 10;
                self.load.burst(index, 900);
                self.load.offer(TRICKLE, 2 * SECOND + 8 * world.plan.round_trip).await;
                self.expire(broker(index));
                *world.handler_time.lock() = Duration::ZERO;
            }
            Fault::Shrink(index) => TOPICS.iter().for_each(|topic| broker(index).create_topic(topic, 1)),
            Fault::Recreate(messages) => {
                // A broker takes any commit, so one that is still on its way would land in the new topic.
                self.load.offer(TRICKLE, LONGEST_DELAY).await;
                world.journal.lock().trace("the topics are made again");
                // The group's offsets go too, so a member that starts from the end would rightly skip messages.
                *world.start_from.lock() = StartFrom::First;
                self.destroying(false, || TOPICS.iter().for_each(|topic| cluster.delete_topic(topic)));
                tokio::time::sleep(world.plan.round_trip + SECOND / 10).await;
                world.create_topics();
                self.load.burst(0, messages);
            }
            Fault::StaleRoutes(index) => cluster.name_servers()[index].freeze_routes(),
            Fault::ForgottenRoutes(index) => cluster.name_servers()[index].forget_routes(),
            Fault::KillMember(index) | Fault::StopMember(index) => {
                if let Some(member) = self.members[index].take() {
                    if matches!(fault, Fault::KillMember(_)) {
                        network.kill(member.host);
                    }
                    self.leaving.push(member.stop());
                }
            }
            Fault::Reconnect(index) => cluster.proxies()[index].ask_to_reconnect(),
            Fault::Move(_) | Fault::Idle => {}
        }
    }

    fn expire(&self, broker: &MockBroker) {
        // A POP consumer has no position, and a broadcast one keeps none beyond its life.
        let keeps_position = !self.world.plan.is_leased() && self.world.plan.style != Style::Broadcast;
        self.destroying(keeps_position, || broker.expire_messages());
    }

    /// Notes the messages that `act` makes the cluster lose.
    fn destroying(&self, must_be_reported: bool, act: impl FnOnce()) {
        let stored = || {
            let messages = TOPICS.iter().flat_map(|topic| self.world.cluster.messages(topic));
            BTreeMap::from_iter(messages.map(|message| {
                let queue = Queue::new(message.topic(), message.broker(), message.queue_id());
                ((queue, message.offset()), workload::number_of(&message.body()))
            }))
        };
        let before = stored();
        act();
        let (after, mut journal) = (stored(), self.world.journal.lock());
        for (place, number) in before.into_iter().filter(|(place, _)| !after.contains_key(place)) {
            // Until a group has committed on a queue, nothing says that the queue's start is a gap.
            let (broker, topic) = (self.world.cluster.broker(place.0.broker()), place.0.topic());
            let has_position = broker.committed_offset(topic, topic, place.0.id()).is_some();
            journal.destroyed.insert(number, Some(place).filter(|_| must_be_reported && has_position));
        }
    }

    pub fn heal(&mut self, faults: &[Fault]) {
        let world = self.world.clone();
        world.journal.lock().trace("HEALED");
        for fault in faults {
            if let Fault::Election(index, lost) = *fault {
                self.destroying(false, || {
                    world.cluster.brokers()[index].fail_over(lost).expect("a port is free")
                });
            }
            self.note(fault, faults.len());
        }
        world.cluster.heal().expect("the servers restart");
        world.network.heal();
        world.create_topics();
        (0..self.members.len()).for_each(|index| self.start_member(index));
    }

    /// `fault` is one of this many `faults` of a round.
    fn note(&mut self, fault: &Fault, faults: usize) {
        let (left, settings, now) = (&mut self.aftermath, self.world.plan.settings(), Instant::now());
        let mut hold = |time| left.held_until = left.held_until.max(Some(now + time));
        // A lock outlives a member that could not give it up.
        match fault {
            Fault::HalfOpen(..) | Fault::Move(_) => left.has_half_open = true,
            Fault::KillMember(_) => hold(LOCK_EXPIRY),
            Fault::Requests(..) => hold(LOCK_EXPIRY + LONGEST_DELAY),
            Fault::LostNotices(_) => left.has_lost_notices = true,
            _ => {}
        }
        if matches!(fault, Fault::StopMember(_)) && faults > 1 {
            hold(LOCK_EXPIRY);
        }
        left.has_lost_member |= matches!(fault, Fault::KillMember(_) | Fault::StopMember(_));
        left.has_lost_requests |= matches!(fault, Fault::Requests(..));
        left.has_recreated |= matches!(fault, Fault::Recreate(_));
        left.has_reused_offsets |= matches!(fault, Fault::Recreate(_) | Fault::Election(_, 1..));
        if left.has_half_open && left.has_lost_member {
            hold(MEMBER_EXPIRY);
        }
        if matches!(
            fault,
            Fault::Shrink(_) | Fault::Recreate(_) | Fault::StaleRoutes(_) | Fault::ForgottenRoutes(_)
        ) {
            left.stale_until = Some(now + settings.route_refresh_interval);
            left.may_lack_route = true;
        }
        if std::mem::take(&mut self.has_blind_member) {
            left.stale_until = Some(now + settings.route_refresh_interval);
        }
        left.may_lack_route |= matches!(fault, Fault::Requests(..));
    }

    /// Kills what is to stay dead.
    pub fn inflict(&mut self, casualty: Casualty) {
        self.world.journal.lock().trace(format_args!("FOR GOOD {casualty:?}"));
        let name_servers = self.world.cluster.name_servers().iter();
        match casualty {
            Casualty::None => {}
            Casualty::Killed(server) => self.server(server).stop(),
            Casualty::Frozen(server) => self.server(server).silence(),
            Casualty::AllNameServers { is_frozen: true } => name_servers.for_each(|server| server.silence()),
            Casualty::AllNameServers { is_frozen: false } => name_servers.for_each(|server| server.stop()),
        }
    }
}
