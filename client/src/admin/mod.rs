//! Managing a cluster's topics and groups.

mod groups;
mod topics;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{Command, GetClusterInfo};

use crate::State;
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Listener, Reporter};
use crate::instance::{Broker, Instance, Lease, Member, Role};
use crate::lifecycle::Lifecycle;
use crate::settings::Settings;

/// Creates and deletes topics and groups, on every broker that the name servers list.
///
/// Calls can be repeated, which is how to finish one that failed on some brokers or was dropped.
///
/// ```no_run
/// # async fn run() -> Result<(), liftmq::Error> {
/// let admin = liftmq::Admin::builder().name_server("127.0.0.1:9876").build()?;
/// admin.start().await?;
/// admin.create_topic("orders", 8).await?;
/// admin.shutdown().await
/// # }
/// ```
#[derive(Clone)]
pub struct Admin(Arc<Inner>);

struct Inner {
    settings: Settings,
    listener: Listener,
    lifecycle: Lifecycle<Session>,
}

/// Builds an [`Admin`].
#[derive(Clone)]
#[must_use]
pub struct AdminBuilder {
    settings: Settings,
    listener: Listener,
}

impl AdminBuilder {
    service_settings!();

    /// Checks the settings. Nothing connects before the first call.
    pub fn build(self) -> Result<Admin> {
        let (settings, listener) = (self.settings.checked()?, self.listener);
        Ok(Admin(Arc::new(Inner { settings, listener, lifecycle: Lifecycle::new("admin") })))
    }
}

impl Admin {
    /// Starts describing an admin.
    pub fn builder() -> AdminBuilder {
        AdminBuilder { settings: Settings::default(), listener: Listener::default() }
    }

    /// Makes the admin ready for calls.
    pub async fn start(&self) -> Result<()> {
        let open = |stop: tokio_util::sync::CancellationToken| async move {
            let lease = Lease::acquire(&self.0.settings, Role::Guest)?;
            let (reporter, events) = self.0.listener.open();
            let session = Arc::new(Session { instance: lease.instance.clone(), reporter });
            lease.register(session.clone());
            let task = events.beside(async move {
                stop.cancelled().await;
                let deadline = lease.instance.request_deadline();
                lease.release(deadline).await;
                Ok(())
            });
            Ok((session, task))
        };
        self.0.lifecycle.start(open).await
    }

    /// Releases the admin's connections. Dropping the last clone does so too, without waiting.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.lifecycle.shutdown().await
    }

    /// Where the admin is in its life.
    pub fn state(&self) -> State {
        self.0.lifecycle.state()
    }
}

struct Session {
    instance: Arc<Instance>,
    reporter: Reporter,
}

/// Which of a broker's servers a request is for.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Masters,
    MastersAndReplicas,
}

impl Session {
    /// Every broker that any name server lists, by name.
    async fn brokers(&self) -> Result<Vec<Arc<Broker>>> {
        let answers = self.instance.ask_name_servers(&GetClusterInfo {}).await?;
        let listed: BTreeMap<_, _> = answers.into_iter().flat_map(|info| info.0.broker_addr_table).collect();
        if listed.is_empty() {
            return Err(Error::new(ErrorKind::NoRoute, "the name servers list no broker"));
        }
        Ok(listed.values().map(|data| self.instance.brokers.learn(data)).collect())
    }

    /// Sends `command` to all at once, so that one failure keeps it from no other broker.
    async fn tell_brokers<C: Command + Sync>(
        &self,
        brokers: &[Arc<Broker>],
        reach: Reach,
        command: &C,
    ) -> Result<()> {
        let tell = async |broker: &Arc<Broker>| {
            let addresses = match reach {
                Reach::Masters => vec![broker.require_master()?],
                Reach::MastersAndReplicas => {
                    broker.addresses().into_iter().map(|(_, address)| address).collect()
                }
            };
            let results =
                join_all(addresses.iter().map(|address| self.instance.call(address, command))).await;
            all_succeeded(results).map_err(|error| error.context(format_args!("broker {}", broker.name)))
        };
        let mut telling = Vec::new();
        for broker in brokers {
            telling.push(tell(broker));
        }
        all_succeeded(join_all(telling).await)
    }
}

/// One error that names every failure, with the kind of the first.
fn all_succeeded<T>(results: Vec<Result<T>>) -> Result<()> {
    let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    let all: Vec<_> = errors.iter().map(Error::to_string).collect();
    errors.first().map_or(Ok(()), |first| Err(first.reworded(all.join("; "))))
}

impl Member for Session {
    fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    fn topics(&self) -> Vec<String> {
        Vec::new()
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("state", &self.state()).finish()
    }
}

impl fmt::Debug for AdminBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
