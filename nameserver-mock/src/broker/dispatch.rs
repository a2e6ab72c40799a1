//! Which method of the broker serves which request.

use std::sync::Arc;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, Header, code};
use liftmq_remoting::transport::{Connection, Handler, Responder, dispatch};

use super::{Broker, Role};
use crate::server::{Call, Refusal};

/// One request on its way through the broker.
pub(super) struct Serving {
    broker: Arc<Broker>,
    pub role: Role,
    pub call: Call,
}

impl Broker {
    pub fn serve(self: &Arc<Self>, role: Role, call: Call, frame: Frame) {
        let serving = Serving { broker: self.clone(), role, call };
        dispatch(&serving, &serving.call.peer.connection, frame);
    }
}

impl Serving {
    pub fn require_master(&self) -> Result<(), Refusal> {
        match self.role {
            Role::Master => Ok(()),
            Role::Replica => Err(Refusal::new(
                code::SYSTEM_BUSY,
                "[REJECTREQUEST]system busy, start flow control for a while",
            )),
        }
    }
}

/// Requests whose reply is what the state's method of the same name returns.
macro_rules! answered {
    ($($method:ident: $command:ty,)*) => {$(
        fn $method(&self, request: $command, _: Responder<$command>) {
            let result: Result<<$command as Command>::Reply, _> = self.broker.lock().$method(request, self);
            self.call.answer(result);
        }
    )*};
}

/// Requests whose method replies by itself, perhaps later, unless it refuses.
macro_rules! deferred {
    ($($method:ident: $command:ty,)*) => {$(
        fn $method(&self, request: $command, _: Responder<$command>) {
            let result = self.broker.lock().$method(request, self);
            result.unwrap_or_else(|refusal| self.call.refuse(refusal));
        }
    )*};
}

impl Handler for Serving {
    fn refuse(&self, _: &Connection, _: &Header, response: Frame) {
        self.call.refuse(Refusal::new(response.header.code, response.header.remark));
    }

    answered! {
        send_back: SendBack,
        query_offset: QueryOffset,
        commit_offset: CommitOffset,
        search_offset: SearchOffset,
        get_max_offset: GetMaxOffset,
        get_min_offset: GetMinOffset,
        heartbeat: Heartbeat,
        unregister: Unregister,
        get_members: GetMembers,
        lock_queues: LockQueues,
        unlock_queues: UnlockQueues,
        put_topic: PutTopic,
        delete_topic: DeleteTopic,
        put_group: PutGroup,
        delete_group: DeleteGroup,
    }

    deferred! {
        send_message: SendMessage,
        pull: Pull,
    }
}
