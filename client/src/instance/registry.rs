//! Finds the instance for a service's settings, and stops it when its last user leaves.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::member::{Member, MemberEntry, Role};
use super::{Instance, unregister};
use crate::model::{Error, ErrorKind, Result};
use crate::observe::Tracer;
use crate::settings::Settings;
use crate::support::Mutex;

/// Also held while a member joins or leaves, so that nobody joins an instance that is stopping.
static INSTANCES: Mutex<Vec<Weak<Instance>>> = Mutex::new(Vec::new());

/// One service's use of an instance.
pub(crate) struct Registration {
    pub instance: Arc<Instance>,
    id: u64,
    role: Role,
}

impl Registration {
    pub fn acquire(settings: &Settings, role: Role) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let runtime = Handle::try_current().map_err(|_| {
            Error::new(ErrorKind::WrongState, "`start` must be called within a tokio runtime")
        })?;
        // Before the lock, as it registers with the application's recorder.
        let tracer = settings.observation.trace_topic.as_deref().map(Tracer::new);
        let mut instances = INSTANCES.lock();
        instances.retain(|instance| instance.strong_count() > 0);
        let shared = instances.iter().filter_map(Weak::upgrade).find(|instance| {
            // Two members of a group need two client ids, or each would take the same queues.
            let is_taken = matches!(role, Role::Consumer(_)) && instance.members.has_role(&role);
            // A gRPC proxy knows a client id as one producer or one consumer.
            !instance.tasks.stop.is_cancelled()
                && !settings.is_grpc()
                && instance.tasks.runtime.id() == runtime.id()
                && instance.settings == *settings
                && !is_taken
        });
        let instance = match shared {
            Some(instance) => instance,
            None => Instance::launch(settings, runtime, tracer)
                .inspect(|new| instances.push(Arc::downgrade(new)))?,
        };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        instance.members.entries.lock().push(MemberEntry { id, role: role.clone(), member: None });
        Ok(Self { instance, id, role })
    }

    /// From now on `member` is in the heartbeats, and hears of routes and requests.
    pub fn register(&self, member: Arc<dyn Member>) {
        if let Some(entry) = self.instance.members.entries.lock().iter_mut().find(|entry| entry.id == self.id)
        {
            entry.member = Some(member);
        }
        self.instance.heartbeats.membership_changed();
    }

    /// Leaves the group and, as the last user, stops the instance and joins its tasks.
    pub async fn release(self, deadline: Instant) {
        let instance = self.instance.clone();
        if let Some(sender) = &instance.trace_sender {
            sender.flush(deadline).boxed().await;
        }
        // The group's entry is kept until the brokers have been told, so that a new member of the group
        // gets a different client id.
        if self.withdraw() {
            unregister(&instance, &self.role, deadline).boxed().await;
        }
        drop(self);
        if instance.tasks.stop.is_cancelled() {
            instance.tasks.tracker.wait().await;
        }
    }

    /// Takes the member out of the heartbeats, and returns whether it was in them.
    fn withdraw(&self) -> bool {
        let mut entries = self.instance.members.entries.lock();
        let member =
            entries.iter_mut().find(|entry| entry.id == self.id).and_then(|entry| entry.member.take());
        drop(entries);
        member.is_some()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let was_registered = self.withdraw();
        let instances = INSTANCES.lock();
        let mut entries = self.instance.members.entries.lock();
        entries.retain(|entry| entry.id != self.id);
        let was_last = entries.is_empty();
        drop(entries);
        if was_last {
            // Closing the connections also leaves the groups.
            return self.instance.halt();
        }
        drop(instances);
        if was_registered {
            let (instance, role) = (self.instance.clone(), self.role.clone());
            self.instance.tasks.spawn(async move {
                unregister(&instance, &role, instance.remoting.request_deadline()).await
            });
        }
    }
}
