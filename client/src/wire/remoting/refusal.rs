//! What brokers' response codes and remarks mean.

use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::Command;
use liftmq_remoting::transport::{CallError, Responder};

use crate::model::{Error, ErrorKind, Refusal};

/// The first row with the code, and with a phrase that the remark contains, applies. Brokers reuse
/// a few codes for many causes, which only the remark tells apart.
const REFUSALS: &[(i32, &[&str], Refusal)] = &[
    // In lower case only: 4.9 ends every denial with a stack frame of its `PlainPermissionManager`.
    (code::SYSTEM_ERROR, &["AclException", "permission"], Refusal::NotPermitted),
    (code::SYSTEM_ERROR, &["AclException"], Refusal::BadCredentials),
    // A proxy words its denials as a 5.x broker does, but under this code.
    (code::SYSTEM_ERROR, &["User:", "has no permission to"], Refusal::NotPermitted),
    (code::SYSTEM_ERROR, &["User:", "is not found"], Refusal::BadCredentials),
    (code::SYSTEM_ERROR, &["check signature failed"], Refusal::BadCredentials),
    (code::SYSTEM_ERROR, &["username cannot be null"], Refusal::BadCredentials),
    // 4.x also says this when DLedger's quorum has not confirmed a message that the leader has stored.
    (code::SYSTEM_ERROR, &["[PC_SYNCHRONIZED]"], Refusal::Stalled),
    (code::SYSTEM_ERROR, &["timer message is under flow control"], Refusal::Busy),
    (code::SYSTEM_ERROR, &["timer message is not enabled"], Refusal::Unsupported),
    (code::SYSTEM_ERROR, &["broker unable to service, until"], Refusal::Unavailable),
    (code::SYSTEM_ERROR, &["create mapped file failed"], Refusal::Unavailable),
    (code::SYSTEM_ERROR, &["[LMQ_CONSUME_QUEUE_NUM_EXCEEDED]"], Refusal::Other),
    (code::SYSTEM_ERROR, &["The specified topic"], Refusal::Other),
    (code::SYSTEM_ERROR, &["is conflict with system topic"], Refusal::Other),
    (code::SYSTEM_ERROR, &["size exceeded"], Refusal::BadMessage),
    (code::SYSTEM_ERROR, &["does not support consumer to filter"], Refusal::Unsupported),
    (code::SYSTEM_ERROR, &["look message by offset failed"], Refusal::Expired),
    // 4.9 throws this for its status until it has taken its first sample, a second after it starts.
    (code::SYSTEM_ERROR, &["NoSuchElementException"], Refusal::NotReady),
    (code::SYSTEM_ERROR, &["the producer group[", "not exist"], Refusal::NoMembers),
    (code::SYSTEM_ERROR, &["is illegal"], Refusal::WrongPlace),
    (code::SYSTEM_ERROR, &["push reply message"], Refusal::WrongPlace),
    // This includes `in-sync replicas not enough`, which 5.x's DLedger says after storing the message.
    (code::SYSTEM_ERROR, &[], Refusal::Failed),
    (code::NO_PERMISSION, &["has no permission to"], Refusal::NotPermitted),
    (code::NO_PERMISSION, &["User:", "permission"], Refusal::NotPermitted),
    (code::NO_PERMISSION, &["User:"], Refusal::BadCredentials),
    (code::NO_PERMISSION, &["signature"], Refusal::BadCredentials),
    (code::NO_PERMISSION, &["username"], Refusal::BadCredentials),
    (code::NO_PERMISSION, &[], Refusal::Forbidden),
    // The proxy could not ask a broker for the topic's type.
    (code::MESSAGE_ILLEGAL, &["expected type is UNSPECIFIED"], Refusal::Busy),
    (code::MESSAGE_ILLEGAL, &["TopicMessageType"], Refusal::WrongMessageType),
    (code::MESSAGE_ILLEGAL, &["key is missing"], Refusal::NeedsKey),
    (code::MESSAGE_ILLEGAL, &[], Refusal::BadMessage),
    (code::SYSTEM_BUSY, &[], Refusal::Busy),
    (code::FLOW_CONTROL, &[], Refusal::Busy),
    (code::POLLING_FULL, &[], Refusal::Busy),
    (code::GO_AWAY, &[], Refusal::GoingAway),
    (code::SERVICE_NOT_AVAILABLE, &[], Refusal::Unavailable),
    (code::NO_BUYER_ID, &[], Refusal::Unavailable),
    (code::NOT_IN_CURRENT_UNIT, &[], Refusal::Unavailable),
    (code::NOT_SUPPORTED, &[], Refusal::Unsupported),
    (code::SUBSCRIPTION_PARSE_FAILED, &[], Refusal::BadArgument),
    // The group is not bound to the topic, or that is not of type `LITE`.
    (code::INVALID_PARAMETER, &["not match"], Refusal::BadArgument),
    (code::INVALID_PARAMETER, &[], Refusal::WrongPlace),
    (code::NOT_LEADER_FOR_QUEUE, &[], Refusal::WrongPlace),
    (code::TOPIC_NOT_EXIST, &[], Refusal::NoTopic),
    (code::GROUP_NOT_EXIST, &[], Refusal::NoGroup),
    (code::CONSUMER_NOT_ONLINE, &[], Refusal::NoMembers),
    (code::SUBSCRIPTION_NOT_EXIST, &["group info not exist"], Refusal::NoMembers),
    (code::SUBSCRIPTION_NOT_EXIST, &[], Refusal::NoSubscription),
    (code::SUBSCRIPTION_NOT_LATEST, &[], Refusal::NoSubscription),
    (code::FILTER_DATA_NOT_EXIST, &[], Refusal::NoSubscription),
    (code::FILTER_DATA_NOT_LATEST, &[], Refusal::NoSubscription),
    (code::QUERY_NOT_FOUND, &[], Refusal::NotFound),
    (code::PULL_NOT_FOUND, &[], Refusal::NotFound),
    (code::POLLING_TIMEOUT, &[], Refusal::NotFound),
    (code::ILLEGAL_OPERATION, &[], Refusal::TooLate),
];

pub(in crate::wire) fn classify(code: i32, remark: &str) -> Refusal {
    let row = REFUSALS
        .iter()
        .find(|(listed, phrases, _)| *listed == code && phrases.iter().all(|phrase| remark.contains(phrase)));
    row.map_or(Refusal::Other, |(_, _, refusal)| *refusal)
}

/// The application's view of a call to `server` that has failed.
pub(crate) fn call_error(server: &str, error: &CallError) -> Error {
    let text = |kind| {
        let remedy = match kind {
            ErrorKind::Authentication => "; check the access key and the secret",
            ErrorKind::PermissionDenied => "; check the broker's ACL",
            ErrorKind::Connection => {
                "; check that the server is up, reachable from here, and agrees about TLS"
            }
            _ => "",
        };
        format!("{}: {error}{remedy}", server.escape_debug())
    };
    let kind = match error {
        CallError::Refused { code, remark } => {
            let refusal = classify(*code, remark);
            return Error::refused(*code, refusal, text(refusal.kind()));
        }
        CallError::Timeout { .. } => ErrorKind::Timeout,
        CallError::QueueFull => ErrorKind::Busy,
        CallError::TooLarge => ErrorKind::InvalidInput,
        CallError::BadReply(_) => ErrorKind::Corrupt,
        _ => ErrorKind::Connection,
    };
    Error::new(kind, text(kind))
}

/// Answers a broker's request with a failure.
pub(crate) fn refuse<C: Command>(responder: Responder<C>, why: impl Into<String>) {
    responder.fail(code::SYSTEM_ERROR, why.into());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_is_hidden_by_an_earlier_one() {
        for (code, phrases, refusal) in REFUSALS {
            assert_eq!(classify(*code, &phrases.join(" ")), *refusal, "{code} {phrases:?}");
        }
    }
}
