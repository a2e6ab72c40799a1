//! Handles the requests that brokers send to the client, and connections that open or close.

use std::sync::Weak;

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::transport::{CallError, CloseReason, Connection, Handler, Responder};

use super::Instance;
use super::member::Role;
use crate::model::Event;
use crate::wire::remoting::{call_error, refuse};

pub(super) struct Incoming(Weak<Instance>);

impl Incoming {
    pub fn new(instance: Weak<Instance>) -> Self {
        Self(instance)
    }

    /// Passes a request to the member with `role`, or refuses it.
    fn forward<C: Command>(
        &self,
        role: Role,
        responder: Responder<C>,
        serve: impl FnOnce(&dyn Handler, Responder<C>),
    ) {
        let members = self.0.upgrade().map(|instance| instance.members.with_role(&role)).unwrap_or_default();
        match members.iter().find_map(|member| member.handler()) {
            Some(handler) => serve(handler, responder),
            None => refuse(responder, format!("this client has no {role:?}")),
        }
    }
}

macro_rules! to_consumer {
    ($($method:ident: $command:ty),*) => {$(
        fn $method(&self, command: $command, responder: Responder<$command>) {
            let role = Role::Consumer(command.group.clone());
            self.forward(role, responder, |handler, responder| handler.$method(command, responder));
        }
    )*};
}

impl Handler for Incoming {
    fn opened(&self, connection: &Connection) {
        let Some(instance) = self.0.upgrade() else { return };
        instance.brokers.failing.lock().remove(connection.address());
        for broker in instance.brokers.with_master(connection.address()) {
            broker.reconnected();
        }
        instance.members.report(&Event::ConnectionOpened { address: connection.address().to_string() });
        instance.members.changed.notify_one();
    }

    fn closed(&self, connection: &Connection, reason: &CloseReason) {
        let Some(instance) = self.0.upgrade() else { return };
        let address = connection.address();
        if !matches!(reason, CloseReason::Local) && instance.brokers.failing.lock().insert(address.clone()) {
            let error = call_error(address, &CallError::Closed { reason: reason.clone(), sent: false });
            instance
                .members
                .report(&Event::ConnectionFailed { address: address.to_string(), error: error.clone() });
            for broker in instance.brokers.with_master(address) {
                *broker.connection_error.lock() = Some(error.clone());
                instance.heartbeats.suspect(&broker);
            }
        }
        instance.members.changed.notify_one();
    }

    fn members_changed(&self, notice: MembersChanged, responder: Responder<MembersChanged>) {
        if let Some(instance) = self.0.upgrade() {
            instance
                .members
                .with_role(&Role::Consumer(notice.group))
                .iter()
                .for_each(|member| member.rebalance());
        }
        responder.reply(&());
    }

    fn lite_topic_taken(&self, notice: LiteTopicTaken, responder: Responder<LiteTopicTaken>) {
        if let Some(instance) = self.0.upgrade() {
            let members = instance.members.with_role(&Role::Consumer(notice.group));
            members.iter().for_each(|member| member.lite_topic_taken(&notice.lite_topic));
        }
        responder.reply(&());
    }

    fn check_transaction(&self, check: CheckTransaction, responder: Responder<CheckTransaction>) {
        let record = Record::split_from(&mut check.record.clone());
        let group = record.as_ref().ok().and_then(|record| record.property(key::PRODUCER_GROUP));
        let role = Role::Producer(group.unwrap_or_default().to_owned());
        self.forward(role, responder, |handler, responder| handler.check_transaction(check, responder));
    }

    fn push_reply(&self, reply: PushReply, responder: Responder<PushReply>) {
        if let Some(instance) = self.0.upgrade() {
            instance.replies.deliver(&reply, responder.connection().address());
        }
        responder.reply(&());
    }

    to_consumer!(
        adopt_offsets: AdoptOffsets,
        get_consumer_status: GetConsumerStatus,
        get_running_info: GetRunningInfo,
        consume_directly: ConsumeDirectly
    );
}
