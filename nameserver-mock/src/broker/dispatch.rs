//! Which method of the broker serves which request.

use std::sync::Arc;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, Header, code};
use liftmq_remoting::transport::{Connection, Handler, Responder, dispatch};

use super::{Broker, Role};
use crate::server::{Call, Refusal, decoded};

const COLLECT_CONSUMER_STATUS: i32 = 223;
const GET_GROUP_CONFIG: i32 = 352;

/// One request on its way through the broker.
pub(super) struct Serving {
    broker: Arc<Broker>,
    pub role: Role,
    pub call: Call,
}

impl Broker {
    pub fn serve(self: &Arc<Self>, role: Role, call: Call, frame: Frame) {
        let serving = Serving { broker: self.clone(), role, call };
        serving.request(&serving.call.peer.connection, frame);
    }
}

impl Serving {
    fn refuse_on_error(&self, result: Result<(), Refusal>) {
        result.unwrap_or_else(|refusal| self.call.refuse(refusal));
    }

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
            self.refuse_on_error(self.broker.lock().$method(request, self));
        }
    )*};
}

impl Handler for Serving {
    /// Serves what needs the frame itself, or has no method in [`Handler`].
    fn request(&self, connection: &Connection, frame: Frame) {
        let field = |name| frame.header.fields.get(name).unwrap_or_default();
        let state = || self.broker.lock();
        let response = match frame.header.code {
            GetTopicConfigs::CODE => Ok(state().describe_topics()),
            GetGroupConfigs::CODE => Ok(state().describe_groups()),
            GetTopicConfig::CODE => state().describe_topic(field("topic")),
            GET_GROUP_CONFIG => state().describe_group(field("group")),
            GetRuntimeInfo::CODE => Ok(state().describe_runtime()),
            GetProducerConnections::CODE => decoded(&frame, |request| state().producer_connections(request)),
            GetProducers::CODE => Ok(state().producers().to_response()),
            GetDelayOffsets::CODE => Ok(state().delay_offsets()),
            GetHaStatus::CODE => Ok(state().ha_status(self.role).to_response()),
            GetRequestModes::CODE => Ok(state().request_modes().to_response()),
            GetBrokerConfig::CODE => Ok(state().describe_config(self.role).to_response()),
            CreateUser::CODE..=ListAcls::CODE => state().users[self.role as usize].serve(&frame),
            UpdateBrokerConfig::CODE => decoded(&frame, |request| state().update_config(request)),
            ForbidGroup::CODE => decoded(&frame, |request| state().forbid_group(request)),
            SetRequestMode::CODE => decoded(&frame, |request| state().set_request_mode(request)),
            QueryAssignment::CODE => decoded(&frame, |request| state().query_assignment(request)),
            SyncLiteTopics::CODE => {
                decoded(&frame, |request| state().sync_lite_topics(request, &self.call.peer))
            }
            FindLiteBacklog::CODE => decoded(&frame, |request| state().find_lite_backlog(request)),
            GetRunningInfo::CODE | ConsumeDirectly::CODE => {
                return self.refuse_on_error(state().relay_to_member(&frame, self));
            }
            COLLECT_CONSUMER_STATUS => {
                return self.refuse_on_error(state().collect_consumer_status(&frame, self));
            }
            _ => return dispatch(self, connection, frame),
        };
        self.call.conclude(response);
    }

    fn search_offset(&self, request: SearchOffset, responder: Responder<SearchOffset>) {
        let last = responder
            .request()
            .fields
            .get("boundaryType")
            .is_some_and(|kind| kind.eq_ignore_ascii_case("upper"));
        self.call.answer(Ok(self.broker.lock().search_offset(&request, last)));
    }

    fn refuse(&self, _: &Connection, _: &Header, response: Frame) {
        self.call.refuse(Refusal::new(response.header.code, response.header.remark));
    }

    answered! {
        send_back: SendBack,
        query_offset: QueryOffset,
        commit_offset: CommitOffset,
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
        check_subscription: CheckSubscription,
        recall_message: RecallMessage,
        ack: Ack,
        batch_ack: BatchAck,
        change_invisible_time: ChangeInvisibleTime,
        get_topic_stats: GetTopicStats,
        get_group_connections: GetGroupConnections,
        get_topic_groups: GetTopicGroups,
        reset_offsets: ResetOffsets,
        query_by_key: QueryByKey,
        view_message: ViewMessage,
    }

    deferred! {
        send_message: SendMessage,
        end_transaction: EndTransaction,
        pull: Pull,
        pop: Pop,
        pop_lite: PopLite,
        get_consume_stats: GetConsumeStats,
    }
}
