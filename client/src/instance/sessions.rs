//! Keeps a session with each gRPC proxy, in place of heartbeats to brokers. A session tells the proxy of the
//! instance's one member, hears its requests, and shows whether it is up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use liftmq_remoting::protocol::command::ConsumerData;
use liftmq_remoting::protocol::version;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::member::Members;
use super::routes::Routes;
use crate::model::{Broker, Error, ErrorKind, Event, GroupPolicy, Refusal, Result};
use crate::settings::Settings;
use crate::support::clock;
use crate::wire::grpc::{Announcement, Grpc, Notice, Proxy, Standing, Telemetry};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// How long a proxy is waited for when a session ends.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct Sessions {
    grpc: Arc<Grpc>,
    settings: Settings,
    routes: Arc<Routes>,
    members: Arc<Members>,
    /// Absent before the member has started, and once it has left.
    wanted: watch::Sender<Option<Arc<Announcement>>>,
    /// The latest announcement that a proxy has answered.
    answered: watch::Sender<Option<(Arc<Announcement>, Result<GroupPolicy>)>>,
}

impl Sessions {
    pub(super) fn new(
        grpc: Arc<Grpc>,
        settings: &Settings,
        routes: &Arc<Routes>,
        members: &Arc<Members>,
    ) -> Self {
        let (settings, routes, members) = (settings.clone(), routes.clone(), members.clone());
        Self { grpc, settings, routes, members, wanted: Default::default(), answered: Default::default() }
    }

    /// Tells the proxies of a consumer that is starting, and returns its group's settings.
    pub async fn greet(&self, consumer: ConsumerData) -> Result<GroupPolicy> {
        self.wanted.send_replace(Some(Arc::new(Announcement::Consumer(consumer))));
        self.announce().await
    }

    /// Returns once a proxy knows the member as it is now.
    pub async fn announce(&self) -> Result<GroupPolicy> {
        self.follow_member();
        let (deadline, mut answers) = (clock::deadline(self.announce_timeout()), self.answered.subscribe());
        let proxy = self.grpc.proxies.pick(None, deadline).await?;
        let is_current = |answer: &Option<(_, _)>| {
            answer.as_ref().map(|(asked, _)| asked) == self.wanted.borrow().as_ref()
        };
        let answer = timeout_at(deadline, answers.wait_for(is_current)).await;
        let answer = answer.ok().and_then(|answer| answer.ok()?.clone());
        answer.map_or_else(|| Err(unanswered(&proxy)), |(_, result)| result)
    }

    /// A proxy asks a broker for a group's settings before it answers.
    fn announce_timeout(&self) -> Duration {
        self.settings.request_timeout.saturating_mul(2)
    }

    pub async fn leave(&self, deadline: Instant) {
        let Some(announcement) = self.wanted.send_replace(None) else { return };
        let deadline = deadline.min(clock::deadline(FAREWELL));
        let proxies = self.grpc.proxies.all();
        let up = proxies.values().filter(|proxy| matches!(proxy.standing(), Standing::Up));
        // A proxy that does not hear this forgets the member after two minutes.
        join_all(Vec::from_iter(up.map(|proxy| self.grpc.terminate(proxy, &announcement, deadline)))).await;
    }

    fn follow_member(&self) {
        let Some(member) = self.members.all().pop() else { return };
        let before = self.wanted.borrow().clone();
        let now = match (member.consumer_data(), before.as_deref()) {
            (Some(data), _) => Announcement::Consumer(data),
            (None, Some(Announcement::Consumer(data))) => {
                Announcement::Consumer(ConsumerData { subscription_data_set: Vec::new(), ..data.clone() })
            }
            // A proxy asks any producer that has named a topic about that topic's transactions.
            (None, _) if member.handler().is_some() => Announcement::Producer(member.topics()),
            (None, _) => Announcement::Producer(Vec::new()),
        };
        if before.as_deref() != Some(&now) {
            self.wanted.send_replace(Some(Arc::new(now)));
        }
    }

    /// A broker can be reached for as long as one of its proxies can.
    fn update_brokers(&self) {
        let brokers = self.members.all().into_iter().flat_map(|member| member.brokers(&self.routes));
        brokers.for_each(|broker| self.update_broker(&broker));
    }

    fn update_broker(&self, broker: &Broker) {
        let serving = self.grpc.proxies.serving(Some(&broker.name));
        let failure = |proxy: &Arc<Proxy>| match proxy.standing() {
            Standing::Down(error) => Some(error),
            _ => None,
        };
        let error =
            serving.iter().map(failure).collect::<Option<Vec<_>>>().and_then(|mut errors| errors.pop());
        match &error {
            Some(_) => drop(broker.mark_unreachable()),
            // The broker's own version is not known, and it is the proxy that refuses what it lacks.
            None => broker.answered(version::V5_5_0),
        }
        *broker.connection_error.lock() = error;
    }

    pub(super) async fn run(self: Arc<Self>) {
        let (mut sessions, mut kept, this) = (FuturesUnordered::new(), BTreeSet::new(), &*self);
        loop {
            self.follow_member();
            self.update_brokers();
            for (address, proxy) in self.grpc.proxies.all() {
                if kept.insert(address.clone()) {
                    sessions.push(async move {
                        proxy.unlisted.run_until_cancelled(this.keep(&proxy)).await;
                        address
                    });
                }
            }
            tokio::select! {
                biased;
                Some(address) = sessions.next() => drop(kept.take(&address)),
                () = self.members.changed.notified() => {}
            }
        }
    }

    async fn keep(&self, proxy: &Arc<Proxy>) {
        let mut failures = 0;
        loop {
            let _ = self.wanted.subscribe().wait_for(Option::is_some).await;
            if let Err(error) = self.session(proxy, &mut failures).await {
                failures += 1;
                self.failed(proxy, error, failures);
            }
            sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
        }
    }

    fn failed(&self, proxy: &Proxy, error: Error, failures: u32) {
        if error.refusal().is_some() || matches!(error.kind(), ErrorKind::Vetoed | ErrorKind::InvalidInput) {
            // The proxy is not at fault, and each call will get its own error.
            let wanted = self.wanted.borrow().clone();
            self.answered.send_replace(wanted.map(|wanted| (wanted, Err(error.clone()))));
            self.set_standing(proxy, Standing::Up);
            if failures == 1 {
                self.members.report(&Event::BackgroundError { error });
            }
        } else if failures == 1 && error.kind() == ErrorKind::Connection && is_in_use(&proxy.standing()) {
            // A load balancer may have ended only the stream.
            self.set_standing(proxy, Standing::Suspect);
        } else {
            self.set_standing(proxy, Standing::Down(error));
        }
    }

    fn set_standing(&self, proxy: &Proxy, standing: Standing) {
        let (before, address) =
            (self.grpc.proxies.set_standing(proxy, standing.clone()), proxy.address.to_string());
        match standing {
            Standing::Up if !is_in_use(&before) => self.members.report(&Event::ConnectionOpened { address }),
            Standing::Down(error) if !matches!(before, Standing::Down(_)) => {
                self.members.report(&Event::ConnectionFailed { address, error })
            }
            _ => return,
        }
        self.update_brokers();
    }

    /// Ends without an error when the member has left, or the proxy has asked for a new connection.
    async fn session(&self, proxy: &Arc<Proxy>, failures: &mut u32) -> Result<()> {
        let mut wanted = self.wanted.subscribe();
        let mut telemetry = self.grpc.telemetry(proxy).await?;
        'announcing: loop {
            let Some(announcement) = wanted.borrow_and_update().clone() else { break };
            self.grpc.announce(&mut telemetry, &announcement);
            let settings = self.await_settings(proxy, &mut telemetry).await?;
            self.answered.send_replace(Some((announcement.clone(), Ok(settings))));
            *failures = 0;
            self.set_standing(proxy, Standing::Up);
            // A proxy drops a member's lite topics when a stream of that member's breaks.
            self.members.all().iter().for_each(|member| member.rebalance());
            let mut next_beat = clock::deadline(self.settings.heartbeat_interval);
            loop {
                tokio::select! {
                    biased;
                    _ = wanted.changed() => continue 'announcing,
                    () = tokio::time::sleep_until(next_beat) => {}
                    () = proxy.suspected.notified() => {}
                    notice = telemetry.next() => match notice? {
                        Notice::Reconnect => {
                            proxy.reconnect();
                            break 'announcing;
                        }
                        notice => {
                            self.pass_on(proxy, notice);
                            continue;
                        }
                    },
                }
                let earliest_next = clock::deadline(FIRST_RETRY);
                match self.grpc.heartbeat(proxy, &announcement).await {
                    Err(error) if error.is(Refusal::NoSubscription) => continue 'announcing,
                    result => result?,
                }
                self.set_standing(proxy, Standing::Up);
                tokio::time::sleep_until(earliest_next).await;
                next_beat = clock::deadline(self.settings.heartbeat_interval);
            }
        }
        let _ = timeout(FAREWELL, telemetry.finish()).await;
        Ok(())
    }

    async fn await_settings(&self, proxy: &Proxy, telemetry: &mut Telemetry) -> Result<GroupPolicy> {
        // On a congested connection it may take longer, but not without end.
        let give_up_at = clock::deadline(self.announce_timeout().saturating_mul(4));
        while Instant::now() < give_up_at {
            let next = async {
                timeout(self.announce_timeout(), telemetry.next()).await.map_err(|_| unanswered(proxy))?
            };
            match self.grpc.unless_silent(proxy, next).await? {
                Some(Notice::Settings(settings)) => return Ok(settings),
                Some(notice) => self.pass_on(proxy, notice),
                None => {}
            }
        }
        Err(unanswered(proxy))
    }

    fn pass_on(&self, proxy: &Proxy, notice: Notice) {
        let Some(member) = self.members.all().pop() else { return };
        match notice {
            Notice::CheckTransaction(record, id) => member.check_transaction(record, &proxy.address, id),
            Notice::LiteTopicTaken(name) => member.lite_topic_taken(&name),
            Notice::Settings(_) | Notice::Reconnect => {}
        }
    }
}

fn is_in_use(standing: &Standing) -> bool {
    matches!(standing, Standing::Up | Standing::Suspect)
}

fn unanswered(proxy: &Proxy) -> Error {
    Error::new(ErrorKind::Timeout, format!("{proxy} did not answer this client's settings in time"))
}
