use std::marker::PhantomData;

use super::{CloseReason, Connection};
use crate::protocol::command::*;
use crate::protocol::{Frame, Header, code};

/// Answers one request of type `C`, at once or from another task later. Dropping it answers nothing.
#[derive(Debug)]
pub struct Responder<C> {
    connection: Connection,
    request: Header,
    command: PhantomData<fn(C)>,
}

impl<C: Command> Responder<C> {
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// The header that the command was read from.
    pub fn request(&self) -> &Header {
        &self.request
    }

    pub fn reply(self, reply: &C::Reply) {
        self.respond(reply.to_response());
    }

    pub fn fail(self, code: i32, remark: impl Into<String>) {
        self.respond(Frame::failure(code, remark));
    }

    /// Sends `response` as it is, unless the request was oneway.
    pub fn respond(self, response: Frame) {
        respond(&self.connection, &self.request, response);
    }
}

fn respond(connection: &Connection, request: &Header, response: Frame) {
    if !request.is_oneway() {
        connection.respond(request.opaque, response);
    }
}

macro_rules! handlers {
    ($($(#[$doc:meta])* fn $dispatch:ident { $($method:ident: $command:ident $(| $alias:ident)*,)* })*) => {
        /// Receives a connection's requests and hears of its life, on both clients and servers.
        ///
        /// Methods run on the connection's task, so they must not block. Each request's default
        /// is to be refused as unsupported.
        #[allow(unused_variables)]
        pub trait Handler: Send + Sync + 'static {
            fn opened(&self, connection: &Connection) {}

            /// The connection has ended, or never opened ([`CloseReason::Connect`]).
            fn closed(&self, connection: &Connection, reason: &CloseReason) {}

            /// Sees every request first. A server overrides it, and passes those it wants served to [`dispatch`].
            fn request(&self, connection: &Connection, frame: Frame) {
                dispatch_to_client(self, connection, frame);
            }

            /// Sends the response to a request that reached no typed method.
            fn refuse(&self, connection: &Connection, request: &Header, response: Frame) {
                respond(connection, request, response);
            }

            $($(fn $method(&self, command: $command, responder: Responder<$command>) {
                self.refuse(&responder.connection, &responder.request, unsupported(&responder.request));
            })*)*
        }

        $($(#[$doc])*
        pub fn $dispatch<H: Handler + ?Sized>(handler: &H, connection: &Connection, frame: Frame) {
            let refusal = match frame.header.code {
                $(<$command as Command>::CODE $(| $command::$alias)* => match $command::read(&frame) {
                    Ok(command) => {
                        let (connection, request) = (connection.clone(), frame.header);
                        return handler.$method(command, Responder { connection, request, command: PhantomData });
                    }
                    Err(error) => Frame::failure(code::SYSTEM_ERROR, error.to_string()),
                },)*
                _ => unsupported(&frame.header),
            };
            handler.refuse(connection, &frame.header, refusal);
        })*
    };
}

fn unsupported(request: &Header) -> Frame {
    Frame::failure(code::NOT_SUPPORTED, format!(" request type {} not supported", request.code))
}

handlers! {
    /// Decodes a request to a server, and calls the handler's method for it.
    fn dispatch {
        get_route: GetRoute,
        get_cluster_info: GetClusterInfo,
        list_topics: ListTopics,
        delete_route: DeleteRoute,

        send_message: SendMessage | CODE_V1 | CODE_BATCH | CODE_REPLY | CODE_REPLY_V1,
        end_transaction: EndTransaction,
        recall_message: RecallMessage,

        pull: Pull | CODE_LITE,
        send_back: SendBack,
        query_offset: QueryOffset,
        commit_offset: CommitOffset,
        search_offset: SearchOffset,
        get_max_offset: GetMaxOffset,
        get_min_offset: GetMinOffset,

        heartbeat: Heartbeat,
        unregister: Unregister,
        get_members: GetMembers,
        check_subscription: CheckSubscription,
        lock_queues: LockQueues,
        unlock_queues: UnlockQueues,

        pop: Pop,
        pop_lite: PopLite,
        ack: Ack,
        batch_ack: BatchAck,
        change_invisible_time: ChangeInvisibleTime,

        put_topic: PutTopic,
        delete_topic: DeleteTopic,
        put_group: PutGroup,
        delete_group: DeleteGroup,
        get_topic_stats: GetTopicStats,
        get_group_connections: GetGroupConnections,
        get_consume_stats: GetConsumeStats,
        get_topic_groups: GetTopicGroups,
        reset_offsets: ResetOffsets,
        query_by_key: QueryByKey,
        view_message: ViewMessage,
    }

    /// The same for a request to a client, which then links no decoder of the others.
    fn dispatch_to_client {
        check_transaction: CheckTransaction,
        members_changed: MembersChanged,
        adopt_offsets: AdoptOffsets,
        get_consumer_status: GetConsumerStatus,
        get_running_info: GetRunningInfo,
        consume_directly: ConsumeDirectly,
        push_reply: PushReply,
        lite_topic_taken: LiteTopicTaken,
    }
}
