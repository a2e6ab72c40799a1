//! What a proxy's status codes and their texts mean.

use http::HeaderMap;
use liftmq_remoting::grpc::Status;
use liftmq_remoting::grpc::status::*;
use liftmq_remoting::protocol::code;

use super::Proxy;
use crate::model::{Error, ErrorKind, Refusal, Result};
use crate::wire::remoting;

const MAX_SHOWN_CHARS: usize = 1024;

/// The first row with the code, and with phrases that the text contains, applies. A proxy passes on most of a
/// broker's refusals under one code, with only the remark to tell them apart.
const REFUSALS: &[(i32, &[&str], Refusal)] = &[
    (UNAUTHORIZED, &["no permission"], Refusal::NotPermitted),
    (UNAUTHORIZED, &[], Refusal::BadCredentials),
    // The topic's brokers have no master, or have left the route.
    (FORBIDDEN, &["no writable queue"], Refusal::Busy),
    (FORBIDDEN, &[], Refusal::Forbidden),
    // The proxy could not ask a broker for the topic's type.
    (WRONG_MESSAGE_TYPE, &["expected type is UNSPECIFIED"], Refusal::Busy),
    (WRONG_MESSAGE_TYPE, &[], Refusal::WrongMessageType),
    (ILLEGAL_TAG, &[], Refusal::BadMessage),
    (ILLEGAL_KEY, &[], Refusal::BadMessage),
    (ILLEGAL_MESSAGE_GROUP, &[], Refusal::BadMessage),
    (ILLEGAL_PROPERTY, &[], Refusal::BadMessage),
    (ILLEGAL_MESSAGE_ID, &[], Refusal::BadMessage),
    (ILLEGAL_DELIVERY_TIME, &[], Refusal::BadMessage),
    (MESSAGE_CORRUPTED, &[], Refusal::BadMessage),
    (PAYLOAD_TOO_LARGE, &[], Refusal::BadMessage),
    (BODY_TOO_LARGE, &[], Refusal::BadMessage),
    (BODY_EMPTY, &[], Refusal::BadMessage),
    (PROPERTIES_TOO_LARGE, &[], Refusal::BadMessage),
    (ILLEGAL_TOPIC, &[], Refusal::BadArgument),
    (ILLEGAL_GROUP, &[], Refusal::BadArgument),
    (ILLEGAL_LITE_TOPIC, &[], Refusal::BadArgument),
    (ILLEGAL_FILTER, &[], Refusal::BadArgument),
    (ILLEGAL_INVISIBLE_TIME, &[], Refusal::BadArgument),
    (UNKNOWN_CLIENT, &[], Refusal::NoSubscription),
    (MESSAGE_NOT_FOUND, &[], Refusal::NotFound),
    (TOPIC_NOT_FOUND, &[], Refusal::NoTopic),
    (GROUP_NOT_FOUND, &[], Refusal::NoGroup),
    (TOO_MANY_REQUESTS, &[], Refusal::Busy),
    (NOT_IMPLEMENTED, &[], Refusal::Unsupported),
    (UNSUPPORTED, &[], Refusal::Unsupported),
    // The broker never got the request, so it can be repeated for as long as a busy broker's would be.
    (INTERNAL_SERVER_ERROR, &["connect to", "failed"], Refusal::Busy),
    (INTERNAL_SERVER_ERROR, &["key is missing"], Refusal::NeedsKey),
    (INTERNAL_SERVER_ERROR, &["message is illegal"], Refusal::BadMessage),
    (INTERNAL_SERVER_ERROR, &["timer message illegal"], Refusal::BadMessage),
    (INTERNAL_SERVER_ERROR, &["subscription failed"], Refusal::BadArgument),
    (INTERNAL_SERVER_ERROR, &["bind topic not match"], Refusal::BadArgument),
    (INTERNAL_SERVER_ERROR, &["message type not match"], Refusal::BadArgument),
    (INTERNAL_SERVER_ERROR, &["service not available"], Refusal::Unavailable),
    (INTERNAL_SERVER_ERROR, &["forbidden"], Refusal::Forbidden),
    (INTERNAL_SERVER_ERROR, &["no permission"], Refusal::Forbidden),
    (INTERNAL_SERVER_ERROR, &["recall failed, operation is"], Refusal::Forbidden),
    (INTERNAL_SERVER_ERROR, &["recall failed"], Refusal::TooLate),
];

fn classify(status: &Status) -> Refusal {
    let row = REFUSALS.iter().find(|(code, phrases, _)| {
        *code == status.code && phrases.iter().all(|phrase| status.message.contains(phrase))
    });
    match (row, status.code) {
        (Some((_, _, refusal)), _) => *refusal,
        (None, INTERNAL_SERVER_ERROR) => remoting::classify(code::SYSTEM_ERROR, &status.message),
        // The caller's fault, so nothing was done.
        (None, 40000..=49999) => Refusal::Other,
        (None, _) => Refusal::Failed,
    }
}

/// Fails unless the proxy has done what was asked.
pub(super) fn check(proxy: &Proxy, status: Option<&Status>) -> Result<()> {
    let Some(status) = status else {
        return Err(Error::new(ErrorKind::Corrupt, format!("{proxy}: the reply has no status")));
    };
    if status.code == OK {
        return Ok(());
    }
    let refusal = classify(status);
    let remedy = match refusal {
        Refusal::BadCredentials => "; check the access key and the secret",
        Refusal::NotPermitted => "; check the ACL",
        Refusal::WrongMessageType => "; a topic takes only the kind of message that its `message.type` names",
        _ => "",
    };
    let text = format!("{proxy}: refused with status {}: {}{remedy}", status.code, shown(&status.message));
    let error = Error::refused(status.code, refusal, text);
    Err(match status.code {
        FLUSH_TIMEOUT | REPLICATION_TIMEOUT | REPLICA_NOT_AVAILABLE => {
            error.recast(ErrorKind::Unconfirmed, "do not send it again")
        }
        _ => error,
    })
}

/// What hooks are told: 0 for success, as on remoting.
pub(super) fn response_code(status: Option<&Status>) -> i32 {
    status.map(|status| status.code).filter(|code| *code != OK).unwrap_or(code::SUCCESS)
}

/// How gRPC itself says that a call has ended, if `metadata` has that.
pub(super) fn of_call(metadata: &HeaderMap) -> Option<Result<()>> {
    let text_of = |name| metadata.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let code: i32 = text_of("grpc-status")?.parse().ok()?;
    let text = format!("gRPC status {code}: {}", shown(&text_of("grpc-message").unwrap_or_default()));
    let refused = |refusal| Error::refused(code, refusal, text.clone());
    Some(Err(match code {
        0 => return Some(Ok(())),
        3 => refused(Refusal::BadArgument),
        // The proxy cancels a call whose deadline has passed.
        1 | 4 => Error::new(ErrorKind::Timeout, text),
        7 => refused(Refusal::NotPermitted),
        8 if text.contains("size") => refused(Refusal::BadMessage),
        12 => refused(Refusal::Unsupported),
        14 => Error::new(ErrorKind::Connection, text),
        16 => refused(Refusal::BadCredentials),
        _ => refused(Refusal::Failed),
    }))
}

/// A server's text, made safe for a log or a terminal.
pub(super) fn shown(text: &str) -> String {
    text.chars().take(MAX_SHOWN_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_is_hidden_by_an_earlier_one() {
        for (code, phrases, refusal) in REFUSALS {
            assert_eq!(classify(&Status::new(*code, phrases.join(" "))), *refusal, "{code} {phrases:?}");
        }
    }
}
