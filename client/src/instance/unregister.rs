//! Takes a member out of its group on every broker, without disturbing the connection's other users.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::Unregister;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Instance;
use super::heartbeat::Server;
use super::member::Role;
use crate::support::clock;

/// How long a shutdown waits for a broker to confirm an unregistration. After that it is retried in the
/// background.
const WAIT: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// By then a broker has dropped a member that sent no heartbeat.
const MEMBER_EXPIRY: Duration = Duration::from_secs(130);

/// Leaves the group on every broker, unless a member here is still in it.
///
/// A consumer that stayed listed would hold queues that nobody reads, so the brokers are asked
/// until they confirm. Meanwhile a new consumer of the group gets another instance and id, as a
/// late request would remove it too.
pub(crate) async fn unregister(instance: &Arc<Instance>, role: &Role, deadline: Instant) {
    #[cfg(feature = "grpc")]
    if let Some(sessions) = &instance.sessions {
        return sessions.leave(deadline).await;
    }
    let mut request = Unregister { client_id: instance.client_id.clone(), ..Unregister::default() };
    match role {
        Role::Producer(group) => {
            request.producer_group.clone_from(group);
            // A broker removes a producer by its connection, but also forgets where replies to
            // this id go, and no heartbeat of the other producers would tell it again.
            if !instance.members.producer_groups().is_empty() {
                request.client_id.push_str("-left");
            }
        }
        Role::Consumer(group) => request.consumer_group.clone_from(group),
        Role::Guest => return,
    }
    instance.members.leaving.lock().push(role.clone());
    let (tasks, instance, role, (done, left)) =
        (&instance.tasks, instance.clone(), role.clone(), oneshot::channel());
    tasks.spawn(async move {
        let servers = instance.heartbeats.servers();
        let leaves = servers.iter().map(|server| leave(&instance, server, &role, request.clone()));
        let _ = tokio::time::timeout(MEMBER_EXPIRY, join_all(leaves)).await;
        let mut leaving = instance.members.leaving.lock();
        if let Some(index) = leaving.iter().position(|other| *other == role) {
            leaving.swap_remove(index);
        }
        let _ = done.send(());
    });
    let _ = tokio::time::timeout_at(deadline.min(clock::deadline(WAIT)), left).await;
}

async fn leave(instance: &Instance, server: &Server, role: &Role, request: Unregister) {
    let request = Unregister { broker_name: server.broker.name.to_string(), ..request };
    let is_consumer = matches!(role, Role::Consumer(_));
    let connection = || instance.remoting.pool.existing(&server.address).map(|connection| connection.id());
    let mut joined_on = None;
    for failures in 1.. {
        let turn = server.turn.lock().await;
        let current = connection();
        // Membership ends with its connection.
        if current.is_none() || *joined_on.get_or_insert(current) != current {
            return;
        }
        if instance
            .members
            .with_role(role)
            .iter()
            .any(|member| !is_consumer || member.consumer_data().is_some())
        {
            // An earlier attempt that timed out may still have removed a member that has since joined
            // again.
            if failures > 1 {
                instance.heartbeats.membership_changed();
            }
            return;
        }
        // This broker's heartbeats wait while an attempt runs, so the first attempts have a short time
        // limit.
        let deadline = instance.remoting.request_deadline().min(clock::deadline(WAIT * failures));
        match instance.remoting.call_by(&server.address, &request, deadline).await {
            Err(error) if is_consumer && !error.is_denial() => drop(turn),
            _ => return,
        }
        tokio::time::sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
    }
}
