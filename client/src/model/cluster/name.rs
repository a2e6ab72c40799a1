//! Topic and group names: their limits, and their form under a namespace.

use liftmq_remoting::protocol::names::{
    self, DEAD_LETTER_PREFIX, MAX_GROUP_LEN, MAX_TOPIC_LEN, REPLY_SUFFIX, RETRY_PREFIX,
};

use crate::model::{Error, Result};

const MAX_LITE_TOPIC_LEN: usize = 64;

/// A prefix that keeps one tenant's topics and groups apart from another's. Empty for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Namespace(pub String);

impl Namespace {
    /// Checks a topic's name and returns the one that servers know it by.
    pub fn topic(&self, name: &str) -> Result<String> {
        self.checked("topic", name, MAX_TOPIC_LEN)
    }

    /// Checks a group's name and returns the one that servers know it by.
    pub fn group(&self, name: &str) -> Result<String> {
        self.checked("group", name, MAX_GROUP_LEN)
    }

    fn checked(&self, what: &str, name: &str, limit: usize) -> Result<String> {
        let wrapped = self.wrap(name);
        let flaw = if name.is_empty() {
            "it is empty".to_owned()
        } else if wrapped.len() > limit {
            format!("it has {} bytes, any namespace included, and the limit is {limit}", wrapped.len())
        } else if let Some(character) = names::illegal_character(name) {
            format!("it holds {character:?}; use only ASCII letters, digits and % | _ -")
        } else {
            return Ok(wrapped);
        };
        let shown: String = name.chars().take(limit).collect();
        Err(Error::invalid(format!("the {what} name {shown:?} is not valid: {flaw}")))
    }

    fn wrap(&self, name: &str) -> String {
        let (prefix, rest) = split_prefix(name);
        if self.0.is_empty() || is_system(name) || self.strip(rest).is_some() {
            return name.to_owned();
        }
        format!("{prefix}{}%{rest}", self.0)
    }

    /// The name that the application knows a topic or group by.
    pub fn unwrap(&self, name: &str) -> String {
        let (prefix, rest) = split_prefix(name);
        format!("{prefix}{}", self.strip(rest).unwrap_or(rest))
    }

    fn strip<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.0)?.strip_prefix('%').filter(|_| !self.0.is_empty())
    }
}

/// A proxy's rules, which hold on remoting too, so that any client can subscribe.
pub(crate) fn check_lite_topic(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    if (1..=MAX_LITE_TOPIC_LEN).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(MAX_LITE_TOPIC_LEN).collect();
    Err(Error::invalid(format!(
        "the lite topic {shown:?} is not valid: use 1 to {MAX_LITE_TOPIC_LEN} ASCII letters, digits, _ or -"
    )))
}

fn split_prefix(name: &str) -> (&str, &str) {
    let prefix = [RETRY_PREFIX, DEAD_LETTER_PREFIX].into_iter().find(|prefix| name.starts_with(prefix));
    name.split_at(prefix.map_or(0, str::len))
}

fn is_system(name: &str) -> bool {
    ["rmq_sys_", "RMQ_SYS_", "CID_RMQ_SYS_"].iter().any(|prefix| name.starts_with(prefix))
        || name.ends_with(REPLY_SUFFIX)
        || name == names::TOOLS_GROUP
        || matches!(name, names::AUTO_CREATE_TOPIC | "SCHEDULE_TOPIC_XXXX" | "TRANS_CHECK_MAX_TIME_TOPIC")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_goes_after_the_retry_prefix_and_spares_system_topics() {
        let namespace = Namespace("eu".into());
        for (bare, wire) in
            [("t", "eu%t"), ("%RETRY%g", "%RETRY%eu%g"), ("%DLQ%g", "%DLQ%eu%g"), ("TBW102", "TBW102")]
        {
            assert_eq!(namespace.topic(bare).unwrap(), wire);
            assert_eq!(namespace.unwrap(wire), bare);
        }
        assert_eq!(Namespace::default().unwrap("%odd"), "%odd");
    }

    #[test]
    fn the_namespace_counts_towards_the_limit() {
        let name = "t".repeat(MAX_TOPIC_LEN);
        assert!(Namespace::default().topic(&name).is_ok());
        assert!(Namespace("eu".into()).topic(&name).unwrap_err().to_string().contains("limit is 127"));
    }
}
