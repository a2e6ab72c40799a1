//! The broker's own settings, under Apache's names.

use std::collections::BTreeMap;

use bytes::Bytes;
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{UpdateBrokerConfig, request_mode};

use super::{Answer, Role, State};
use crate::server::Refusal;

const PERMISSION: &str = "brokerPermission";

/// These concern a disk, which the mock lacks. All are whole numbers.
pub(super) fn default_notes() -> BTreeMap<&'static str, String> {
    let defaults = [("fileReservedTime", 72), ("diskMaxUsedSpaceRatio", 75), ("flushIntervalCommitLog", 500)];
    defaults.into_iter().map(|(name, value)| (name, value.to_string())).collect()
}

impl State {
    /// What the cluster's builder has decided.
    fn fixed_settings(&self, role: Role) -> BTreeMap<&'static str, String> {
        let settings = &self.shared.settings;
        let has_acl = !settings.users.is_empty();
        let fixed = [
            ("authenticationEnabled", has_acl.to_string()),
            ("authenticationMetadataProvider", if has_acl { "liftmq-nameserver-mock" } else { "" }.into()),
            ("authorizationEnabled", has_acl.to_string()),
            ("autoCreateSubscriptionGroup", settings.auto_create_groups.to_string()),
            ("autoCreateTopicEnable", settings.auto_create_topics.to_string()),
            ("brokerClusterName", self.cluster().into()),
            ("brokerId", (role as i64).to_string()),
            ("brokerName", self.name.to_string()),
            ("brokerRole", if role == Role::Master { "ASYNC_MASTER" } else { "SLAVE" }.into()),
            ("defaultMessageRequestMode", request_mode::PULL.into()),
            ("enablePropertyFilter", settings.sql_filters.to_string()),
            ("haMaxGapNotInSync", (256 << 20).to_string()),
            ("useServerSideResetOffset", true.to_string()),
        ];
        fixed.into()
    }

    pub(super) fn describe_config(&self, role: Role) -> Bytes {
        let mut all = self.fixed_settings(role);
        all.extend(self.notes.clone());
        all.insert(PERMISSION, self.policy.permission.to_string());
        all.iter().map(|(name, value)| format!("{name}={value}\n")).collect::<String>().into()
    }

    /// As on Apache, an unknown name and a value that cannot be read are confirmed and ignored.
    pub(super) fn update_config(&mut self, request: UpdateBrokerConfig) -> Answer {
        let (text, fixed) = (String::from_utf8_lossy(&request.changes), self.fixed_settings(Role::Master));
        let changes = || text.lines().filter_map(|line| line.trim().split_once('='));
        if let Some((name, _)) = changes().find(|(name, _)| fixed.contains_key(name)) {
            return Err(Refusal::new(code::NOT_SUPPORTED, format!("the mock cannot change {name}")));
        }
        for (name, number) in changes().filter_map(|(name, value)| Some((name, value.parse::<i32>().ok()?))) {
            if name == PERMISSION {
                self.policy.permission = number;
                self.topics.keys().for_each(|topic| self.register_topic(topic));
            } else if let Some(note) = self.notes.get_mut(name) {
                *note = number.to_string();
            }
        }
        Ok(())
    }
}
