//! ACL 2.0, in which users and their policies are kept apart.

use liftmq_remoting::protocol::command::{
    Acl, AclEntry, AclPolicy, CreateUser, DeleteAcl, DeleteUser, ListAcls, ListUsers, PutAcl, UpdateUser,
    User, acl,
};

use super::{Edit, Policy, PolicyInfo, Table, UserInfo, UserSettings, no_user};
use crate::admin::Session;
use crate::model::Result;

impl UserSettings {
    fn to_user(&self, name: &str) -> User {
        User {
            username: name.into(),
            password: self.secret.clone(),
            user_type: self.is_super.map(|is| if is { acl::SUPER } else { acl::NORMAL }.into()),
            user_status: self.enabled.map(|is| if is { acl::ENABLED } else { acl::DISABLED }.into()),
        }
    }
}

impl Policy {
    fn to_entry(&self) -> AclEntry {
        AclEntry {
            resource: self.resource.to_string(),
            actions: self.actions.iter().map(ToString::to_string).collect(),
            source_ips: self.sources.clone(),
            decision: if self.allows { acl::ALLOW } else { acl::DENY }.into(),
        }
    }
}

impl Session {
    pub(super) async fn user_table(&self, address: &str) -> Result<Table> {
        let remoting = &self.instance.remoting;
        let (users, acls) =
            tokio::try_join!(remoting.call(address, &ListUsers {}), remoting.call(address, &ListAcls {}))?;
        let users = users.0.into_iter().map(|user| UserInfo {
            name: user.username,
            is_super: user.user_type.as_deref() == Some(acl::SUPER),
            enabled: user.user_status.as_deref() != Some(acl::DISABLED),
            trusted_addresses: None,
            servers: Vec::new(),
        });
        let mut policies = Vec::new();
        for Acl { subject, policies: own } in acls.0 {
            policies.extend(own.into_iter().flat_map(|policy| policy.entries).map(|entry| PolicyInfo {
                user: subject.strip_prefix(acl::USER_PREFIX).unwrap_or(&subject).into(),
                resource: entry.resource,
                actions: entry.actions,
                allows: entry.decision == acl::ALLOW,
                sources: entry.source_ips,
                servers: Vec::new(),
            }));
        }
        Ok(Table { users: users.collect(), policies })
    }

    /// A broker refuses what is missing, or exists already, under the code of a denial. So this looks first.
    pub(super) async fn edit_user(&self, address: &str, name: &str, edit: Edit<'_>) -> Result<()> {
        let (remoting, subject) = (&self.instance.remoting, format!("{}{name}", acl::USER_PREFIX));
        let exists = remoting.call(address, &ListUsers {}).await?.0.iter().any(|user| user.username == name);
        match edit {
            Edit::Put(settings) if exists => {
                remoting.call(address, &UpdateUser { name: name.into(), user: settings.to_user(name) }).await
            }
            Edit::Put(settings) => {
                let user =
                    User { password: Some(settings.secret_of_new_user(name)?), ..settings.to_user(name) };
                remoting.call(address, &CreateUser { name: name.into(), user }).await
            }
            Edit::Delete if exists => remoting.call(address, &DeleteUser { name: name.into() }).await,
            Edit::Delete => Ok(()),
            _ if !exists => Err(no_user(name)),
            Edit::Grant(policy) => {
                let policies =
                    vec![AclPolicy { policy_type: acl::CUSTOM.into(), entries: vec![policy.to_entry()] }];
                remoting
                    .call(address, &PutAcl { acl: Acl { subject: subject.clone(), policies }, subject })
                    .await
            }
            Edit::Revoke(resource) => {
                let (acls, resource) = (remoting.call(address, &ListAcls {}).await?.0, resource.to_string());
                let own = acls.into_iter().find(|acl| acl.subject == subject).unwrap_or_default();
                for AclPolicy { policy_type, entries } in own.policies {
                    if entries.iter().any(|entry| entry.resource == resource) {
                        let (subject, resource) = (subject.clone(), resource.clone());
                        remoting.call(address, &DeleteAcl { subject, policy_type, resource }).await?;
                    }
                }
                Ok(())
            }
        }
    }
}
