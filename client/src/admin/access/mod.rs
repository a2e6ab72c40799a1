//! Users and what they may do. Each server keeps its own, under ACL 2.0 or 1.0.

mod accounts;
mod policy;
mod users;

use std::collections::BTreeMap;
use std::fmt;

pub use policy::{Action, Policy, PolicyInfo, Resource};

use super::fan_out::{Partial, Server, ask_each};
use super::{Admin, Session};
use crate::model::{Error, ErrorKind, Result};

const MAX_NAME_BYTES: usize = 255;
const MAX_SECRET_BYTES: usize = 1024;

/// Changes to a user. What is not set keeps its value.
#[derive(Clone, Default)]
#[must_use]
pub struct UserSettings {
    secret: Option<String>,
    is_super: Option<bool>,
    enabled: Option<bool>,
}

impl UserSettings {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the password, or ACL 1.0's secret key, of up to 1,024 bytes. A new user needs one. It travels as
    /// it is, so use TLS.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// Whether it may do everything: ACL 1.0's `admin`. In a new user: false.
    pub fn super_user(self, is_super: bool) -> Self {
        Self { is_super: Some(is_super), ..self }
    }

    /// Whether brokers accept it. ACL 1.0 cannot disable a user.
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled: Some(enabled), ..self }
    }

    fn secret_of_new_user(&self, name: &str) -> Result<String> {
        let text = || format!("user {name} does not exist here, and needs a secret to be created");
        self.secret.clone().ok_or_else(|| Error::new(ErrorKind::Refused, text()))
    }
}

impl fmt::Debug for UserSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_super, enabled, .. } = self;
        f.debug_struct("UserSettings")
            .field("is_super", is_super)
            .field("enabled", enabled)
            .finish_non_exhaustive()
    }
}

/// A user, without its secret. It is listed twice if servers disagree about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct UserInfo {
    /// Its name, which is its access key.
    pub name: String,
    /// Whether it may do everything.
    pub is_super: bool,
    /// Whether brokers accept it.
    pub enabled: bool,
    /// Under ACL 1.0, the addresses from which it needs no secret and may do everything.
    pub trusted_addresses: Option<String>,
    /// The servers that have it so: a master by its broker's name, and a replica as `broker-a#1`.
    pub servers: Vec<String>,
}

/// One server's users and policies.
struct Table {
    users: Vec<UserInfo>,
    policies: Vec<PolicyInfo>,
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Put(&'a UserSettings),
    Delete,
    Grant(&'a Policy),
    /// Has the resource's name on the wire.
    Revoke(&'a Resource),
}

fn no_user(name: &str) -> Error {
    Error::new(ErrorKind::Refused, format!("user {name} does not exist"))
}

/// Joins the equal items of different servers.
fn by_servers<T: Ord>(
    answers: impl Iterator<Item = (String, Vec<T>)>,
    servers_of: fn(&mut T) -> &mut Vec<String>,
) -> Vec<T> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (server, items) in answers {
        items.into_iter().for_each(|item| all.entry(item).or_default().push(server.clone()));
    }
    let join = |(mut item, servers)| {
        *servers_of(&mut item) = servers;
        item
    };
    all.into_iter().map(join).collect()
}

impl Admin {
    /// The users of every master and replica, by name. Users belong to no namespace.
    pub async fn users(&self) -> Result<Partial<Vec<UserInfo>>> {
        Ok(self.access_tables().await?.map(|tables| {
            by_servers(tables.into_iter().map(|(server, table)| (server, table.users)), |user| {
                &mut user.servers
            })
        }))
    }

    /// The policies of every master and replica, by user and resource. Resources have any namespace in
    /// their names.
    pub async fn policies(&self) -> Result<Partial<Vec<PolicyInfo>>> {
        Ok(self.access_tables().await?.map(|tables| {
            let policies = tables.into_iter().map(|(server, table)| (server, table.policies));
            by_servers(policies, |policy| &mut policy.servers)
        }))
    }

    /// Changes a user on every master and replica, creating it where it is missing. A new user may do nothing.
    pub async fn update_user(&self, user: &str, settings: &UserSettings) -> Result<()> {
        let secret = settings.secret.as_deref();
        if secret.is_some_and(|secret| {
            secret.trim().is_empty() || secret.len() > MAX_SECRET_BYTES || secret.contains(char::is_control)
        }) {
            let text =
                format!("a secret is one line of 1 to {MAX_SECRET_BYTES} bytes, with no control character");
            return Err(Error::invalid(text));
        }
        self.edit_user("set up", user, Edit::Put(settings)).await
    }

    /// Deletes a user and its policies from every master and replica. It need not exist.
    pub async fn delete_user(&self, user: &str) -> Result<()> {
        self.edit_user("delete", user, Edit::Delete).await
    }

    /// Gives a user a policy, in place of any that it has for the same resource.
    pub async fn set_policy(&self, user: &str, policy: &Policy) -> Result<()> {
        let policy = policy.checked(&self.0.settings.namespace)?;
        self.edit_user("set a policy of", user, Edit::Grant(&policy)).await
    }

    /// Takes away a user's policy for a resource. It need not have one.
    pub async fn delete_policy(&self, user: &str, resource: &Resource) -> Result<()> {
        let resource = resource.on_wire(&self.0.settings.namespace)?;
        self.edit_user("delete a policy of", user, Edit::Revoke(&resource)).await
    }

    async fn access_tables(&self) -> Result<Partial<Vec<(String, Table)>>> {
        let session = self.0.lifecycle.running("list users")?;
        let ask = |server: Server| async move {
            let table = match session.has_acl_2(&server.address).await? {
                true => session.user_table(&server.address).await?,
                false => session.account_table(&server.address).await?,
            };
            Ok((server.label(), table))
        };
        ask_each(&session.servers(&[]).await?, ask).await
    }

    async fn edit_user(&self, verb: &str, user: &str, edit: Edit<'_>) -> Result<()> {
        let session = self.0.lifecycle.running("change a user")?;
        if !(1..=MAX_NAME_BYTES).contains(&user.len())
            || user.contains(|c: char| c.is_whitespace() || c.is_control())
        {
            let text =
                format!("a user's name has 1 to {MAX_NAME_BYTES} bytes, with no space or control character");
            return Err(Error::invalid(text));
        }
        let apply = |Server { address, .. }| async move {
            match session.has_acl_2(&address).await? {
                true => session.edit_user(&address, user, edit).await,
                false => session.edit_account(&address, user, edit).await,
            }
        };
        let edited = async { ask_each(&session.servers(&[]).await?, apply).await?.complete().map(drop) };
        edited.await.map_err(|error| error.context(format_args!("cannot {verb} user {user}")))
    }
}

impl Session {
    /// Otherwise it has ACL 1.0. Users can be set up for 2.0 before it is turned on.
    async fn has_acl_2(&self, address: &str) -> Result<bool> {
        let config = self.config(address).await?;
        let is_on = |name: &str| config.get(name).is_some_and(|value| value == "true");
        let keeps_users = config.get("authenticationMetadataProvider").is_some_and(|class| !class.is_empty());
        match (keeps_users, is_on("aclEnable")) {
            (false, false) => {
                let text = "its ACL is off; it needs an authenticationMetadataProvider, or aclEnable=true";
                Err(Error::new(ErrorKind::Unsupported, text))
            }
            (has_2, has_1) => Ok(has_2 && (!has_1 || is_on("authenticationEnabled"))),
        }
    }
}
