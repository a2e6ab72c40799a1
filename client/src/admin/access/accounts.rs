//! ACL 1.0, in which an account holds its own permissions and is replaced as a whole.

use liftmq_remoting::protocol::command::{Account, DeleteAccount, ListAccounts, PutAccount};

use super::{Action, Edit, Policy, PolicyInfo, Resource, Table, UserInfo, no_user};
use crate::admin::Session;
use crate::model::{Error, ErrorKind, Refusal, Result};

const DENY: &str = "DENY";
/// A broker refuses anything shorter, with an error that quotes the secret.
const SHORTEST: usize = 7;

fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, format!("it has ACL 1.0, which {what}")))
}

impl Policy {
    fn permission(&self) -> Result<&'static str> {
        let has = |action| self.actions.contains(&action) || self.actions.contains(&Action::All);
        if self.actions.iter().any(|action| !matches!(action, Action::All | Action::Pub | Action::Sub)) {
            return unsupported("has only the actions pub, sub and all");
        }
        match (self.allows, has(Action::Pub), has(Action::Sub)) {
            _ if !self.sources.is_empty() => unsupported("cannot tie a policy to addresses"),
            (false, true, true) => Ok(DENY),
            (false, ..) => unsupported("denies all actions or none"),
            (true, true, true) => Ok("PUB|SUB"),
            (true, true, false) => Ok("PUB"),
            (true, false, _) => Ok("SUB"),
        }
    }
}

/// Without a permission, the account's default applies to the resource.
fn set_permission(account: &mut Account, resource: &Resource, permission: Option<&str>) -> Result<()> {
    let (name, default, listed) = match resource {
        Resource::Topic(name) => (name, &mut account.default_topic_perm, &mut account.topic_perms),
        Resource::Group(name) => (name, &mut account.default_group_perm, &mut account.group_perms),
        Resource::Cluster(_) => return unsupported("has policies only for topics and groups"),
    };
    if name == "*" {
        *default = permission.unwrap_or(DENY).into();
    } else if name.ends_with('*') {
        return unsupported("takes a whole name or *, and no prefix");
    } else {
        listed.retain(|entry| entry.split('=').next().map(str::trim) != Some(name));
        listed.extend(permission.map(|permission| format!("{name}={permission}")));
    }
    Ok(())
}

/// A default of denying is what holds without a policy, and so is not listed as one.
fn policies_of(account: &Account) -> impl Iterator<Item = PolicyInfo> {
    let kinds = [
        ("Topic", &account.default_topic_perm, &account.topic_perms),
        ("Group", &account.default_group_perm, &account.group_perms),
    ];
    kinds.into_iter().flat_map(move |(kind, default, listed)| {
        let listed = listed.iter().filter_map(|entry| entry.split_once('='));
        [("*", default.as_str())].into_iter().chain(listed).filter_map(move |(name, permission)| {
            let (allows, actions) = match permission.trim() {
                "PUB" => (true, vec![Action::Pub]),
                "SUB" => (true, vec![Action::Sub]),
                "PUB|SUB" | "SUB|PUB" => (true, vec![Action::Pub, Action::Sub]),
                _ => (false, vec![Action::All]),
            };
            (allows || name != "*").then(|| PolicyInfo {
                user: account.access_key.clone(),
                resource: format!("{kind}:{}", name.trim()),
                actions: actions.iter().map(ToString::to_string).collect(),
                allows,
                sources: Vec::new(),
                servers: Vec::new(),
            })
        })
    })
}

impl Session {
    async fn accounts(&self, address: &str) -> Result<Vec<Account>> {
        match self.instance.remoting.call(address, &ListAccounts {}).await {
            Err(error) if error.is(Refusal::Unsupported) => {
                unsupported("in this release does not list its accounts; edit plain_acl.yml")
            }
            reply => Ok(reply?.0.plain_access_configs),
        }
    }

    pub(super) async fn account_table(&self, address: &str) -> Result<Table> {
        let accounts = self.accounts(address).await?;
        let users = accounts.iter().map(|account| UserInfo {
            name: account.access_key.clone(),
            is_super: account.admin,
            enabled: true,
            trusted_addresses: Some(account.white_remote_address.clone()).filter(|list| !list.is_empty()),
            servers: Vec::new(),
        });
        Ok(Table { users: users.collect(), policies: accounts.iter().flat_map(policies_of).collect() })
    }

    pub(super) async fn edit_account(&self, address: &str, name: &str, edit: Edit<'_>) -> Result<()> {
        let (remoting, access_key) = (&self.instance.remoting, name.to_owned());
        let old = self.accounts(address).await?.into_iter().find(|account| account.access_key == name);
        let mut account = match (old, edit) {
            (None, Edit::Delete) => return Ok(()),
            (None, Edit::Put(settings)) => Account {
                secret_key: settings.secret_of_new_user(name)?,
                default_topic_perm: DENY.into(),
                default_group_perm: DENY.into(),
                ..Account::default()
            },
            (old, _) => old.ok_or_else(|| no_user(name))?,
        };
        match edit {
            Edit::Delete => return remoting.call(address, &DeleteAccount { access_key }).await,
            Edit::Put(settings) if settings.enabled == Some(false) => {
                return unsupported("cannot disable a user");
            }
            Edit::Put(settings) => {
                account.admin = settings.is_super.unwrap_or(account.admin);
                account.secret_key = settings.secret.clone().unwrap_or(account.secret_key);
            }
            Edit::Grant(policy) => {
                set_permission(&mut account, &policy.resource, Some(policy.permission()?))?
            }
            Edit::Revoke(resource) => set_permission(&mut account, resource, None)?,
        }
        if [name, &account.secret_key].iter().any(|text| text.chars().count() < SHORTEST) {
            return unsupported(&format!("needs a name and a secret of {SHORTEST} characters or more"));
        }
        let request = PutAccount {
            access_key,
            secret: account.secret_key,
            trusted_addresses: account.white_remote_address,
            admin: account.admin,
            default_topic_perm: account.default_topic_perm,
            default_group_perm: account.default_group_perm,
            topic_perms: account.topic_perms.join(",") + ",",
            group_perms: account.group_perms.join(",") + ",",
        };
        remoting.call(address, &request).await
    }
}
