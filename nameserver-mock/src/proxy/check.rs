//! What a proxy refuses before it asks a broker.

use liftmq_remoting::grpc::{Resource, status};
use liftmq_remoting::protocol::names;

use super::{Answer, refusal};
use crate::broker::{check_topic_name, is_system_topic};

pub(super) const MAX_LITE_TOPIC_BYTES: usize = 64;
const MAX_INVISIBLE_MILLIS: i64 = 12 * 3_600_000;

/// Apache's proxy ignores a resource's namespace, so a namespace counts only as a part of the name.
pub(super) fn name(resource: &Option<Resource>) -> &str {
    resource.as_ref().map_or("", |resource| &resource.name)
}

pub(super) fn require(holds: bool, code: i32, otherwise: &str) -> Answer {
    if holds { Ok(()) } else { Err(refusal(code, otherwise)) }
}

pub(super) fn topic(resource: &Option<Resource>) -> Answer<&str> {
    let topic = name(resource);
    check_topic_name(topic).map_err(|problem| refusal(status::ILLEGAL_TOPIC, problem.remark))?;
    require(topic.len() <= names::MAX_TOPIC_LEN, status::ILLEGAL_TOPIC, "the topic is longer than 127")?;
    require(!is_system_topic(topic), status::ILLEGAL_TOPIC, "cannot access system topic")?;
    Ok(topic)
}

pub(super) fn group(resource: &Option<Resource>) -> Answer<&str> {
    let group = name(resource);
    let is_legal =
        (1..=names::MAX_GROUP_LEN).contains(&group.len()) && names::illegal_character(group).is_none();
    require(is_legal, status::ILLEGAL_GROUP, "the specified group is not 1 to 120 of [%|a-zA-Z0-9_-]")?;
    require(!group.starts_with("CID_RMQ_SYS_"), status::ILLEGAL_GROUP, "cannot use system consumer group")?;
    Ok(group)
}

pub(super) fn invisible_time(millis: i64, min: i64) -> Answer<i64> {
    let problem = match millis {
        _ if millis < min => format!("the invisibleTime is too small. min is {min}"),
        ..=MAX_INVISIBLE_MILLIS => return Ok(millis),
        _ => format!("the invisibleTime is too large. max is {MAX_INVISIBLE_MILLIS}"),
    };
    Err(refusal(status::ILLEGAL_INVISIBLE_TIME, problem))
}

pub(super) fn lite_topic(name: &str) -> Answer {
    let is_legal = (1..=MAX_LITE_TOPIC_BYTES).contains(&name.len())
        && name.bytes().all(|c| c.is_ascii_alphanumeric() || matches!(c, b'-' | b'_'));
    require(is_legal, status::ILLEGAL_LITE_TOPIC, "a lite topic is 1 to 64 of [a-zA-Z0-9_-]")
}

/// A tag, a key or a message group, any of which may be empty.
pub(super) fn label(text: &str, code: i32, what: &str) -> Answer {
    if !text.is_empty() && text.trim().is_empty() {
        return Err(refusal(code, format!("{what} cannot be the char sequence of whitespace")));
    } else if text.contains(char::is_control) {
        return Err(refusal(code, format!("{what} cannot contain control character")));
    }
    Ok(())
}

/// `actual` is a message's type and `expected` its topic's.
pub(super) fn message_type(expected: &str, actual: &str) -> Answer {
    if actual != "UNSPECIFIED" && (actual == expected || expected == "MIXED") {
        return Ok(());
    }
    let text = format!(
        "TopicMessageType validate failed, the expected type is {expected}, but actual type is {actual}"
    );
    Err(refusal(status::WRONG_MESSAGE_TYPE, text))
}
