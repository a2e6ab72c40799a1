//! Managing users and what they may do: ACL 2.0, and the accounts of ACL 1.0.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::JsonBody;
use super::{Json, Wire};
use crate::protocol::{DecodeError, Frame, signing};

/// A reply that is a JSON array, or has no body if that would be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing<T>(pub Vec<T>);

impl<T: Clone + Serialize + DeserializeOwned + Send + 'static> Wire for Listing<T> {
    fn write(&self, frame: &mut Frame) {
        if !self.0.is_empty() {
            Json(self.0.clone()).write(frame);
        }
    }

    fn read(frame: &Frame) -> Result<Self, DecodeError> {
        Ok(Self(if frame.body.is_empty() { Vec::new() } else { Json::read(frame)?.0 }))
    }
}

/// The words of ACL 2.0.
pub mod acl {
    pub const SUPER: &str = "Super";
    pub const NORMAL: &str = "Normal";
    pub const ENABLED: &str = "enable";
    pub const DISABLED: &str = "disable";
    pub const ALLOW: &str = "Allow";
    pub const DENY: &str = "Deny";
    /// The kind of policy that operators write.
    pub const CUSTOM: &str = "Custom";
    /// Before a user's name, this makes a policy's subject.
    pub const USER_PREFIX: &str = "User:";
    pub const ACTIONS: [&str; 8] = ["All", "Pub", "Sub", "Create", "Update", "Delete", "Get", "List"];
}

wire! {
    struct CreateUser = 3001 => (); {
        name: String = "username",
        user: User = JsonBody,
    }

    /// Members left at `None` keep their values.
    struct UpdateUser = 3002 => (); {
        name: String = "username",
        user: User = JsonBody,
    }

    /// Also deletes the user's policies.
    struct DeleteUser = 3003 => (); {
        name: String = "username",
    }

    /// The reply has the passwords.
    struct ListUsers = 3005 => Listing<User>; {}

    /// Adds entries. Each replaces any that the subject has for the same resource.
    struct PutAcl = 3006 => (); {
        subject: String = "subject",
        acl: Acl = JsonBody,
    }

    /// Without a resource, it deletes all of the subject's entries.
    struct DeleteAcl = 3008 => (); {
        subject: String = "subject",
        policy_type: String = "policyType",
        resource: String = "resource",
    }

    struct ListAcls = 3010 => Listing<Acl>; {}

    /// ACL 1.0. It needs the secret every time, and keeps the old value of any other text that is left out.
    struct PutAccount = 50 => (); {
        access_key: String = "accessKey",
        secret: String = signing::NEW_SECRET,
        trusted_addresses: String = "whiteRemoteAddress",
        admin: bool = "admin",
        default_topic_perm: String = "defaultTopicPerm",
        default_group_perm: String = "defaultGroupPerm",
        /// Such as `orders=PUB|SUB,audit=DENY`. A comma alone stands for none.
        topic_perms: String = "topicPerms",
        group_perms: String = "groupPerms",
    }

    struct DeleteAccount = 51 => (); {
        access_key: String = "accessKey",
    }

    /// The reply has the secrets. A broker whose ACL is off never answers.
    struct ListAccounts = 54 => Json<Accounts>; {}
}

body! {
    struct User {
        username: String,
        password: Option<String>,
        user_type: Option<String>,
        user_status: Option<String>,
    }

    struct Acl {
        subject: String,
        policies: Vec<AclPolicy>,
    }

    struct AclPolicy {
        policy_type: String,
        entries: Vec<AclEntry>,
    }

    struct AclEntry {
        /// Such as `Topic:orders`, `Group:bill*` or `*`.
        resource: String,
        actions: Vec<String>,
        source_ips: Vec<String>,
        decision: String,
    }

    struct Accounts {
        plain_access_configs: Vec<Account>,
    }

    struct Account {
        access_key: String,
        secret_key: String,
        white_remote_address: String,
        admin: bool,
        default_topic_perm: String,
        default_group_perm: String,
        topic_perms: Vec<String>,
        group_perms: Vec<String>,
    }
}
