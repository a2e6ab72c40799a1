//! ACL 2.0: users, their policies, and which requests they may make.

use std::collections::BTreeMap;
use std::net::IpAddr;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, code, names, signing};

use super::{Answer, Role, State};
use crate::MockClusterBuilder;
use crate::server::{Refusal, decoded};

/// The most users of a broker, and the most policies of a user.
const MOST: usize = 10_000;

struct Account {
    secret: String,
    is_super: bool,
    is_enabled: bool,
    /// By resource.
    entries: BTreeMap<String, AclEntry>,
}

pub(super) struct Users(BTreeMap<String, Account>);

fn deny<T>(remark: impl AsRef<str>) -> Answer<T> {
    Err(Refusal::new(code::NO_PERMISSION, remark))
}

fn is_within(address: IpAddr, range: &str) -> bool {
    let bits = |address: IpAddr| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    };
    let (base, length) = range.split_once('/').unwrap_or((range, "128"));
    base.parse::<IpAddr>().ok().zip(length.parse().ok()).is_some_and(|(base, length)| {
        base.is_ipv4() == address.is_ipv4() && (bits(base) ^ bits(address)).leading_zeros() >= length
    })
}

impl Account {
    fn new(secret: String, is_super: bool) -> Self {
        Self { secret, is_super, is_enabled: true, entries: BTreeMap::new() }
    }

    fn update(&mut self, user: User) {
        self.secret = user.password.unwrap_or(std::mem::take(&mut self.secret));
        self.is_super = user.user_type.map_or(self.is_super, |kind| kind.eq_ignore_ascii_case(acl::SUPER));
        self.is_enabled =
            user.user_status.map_or(self.is_enabled, |is| !is.eq_ignore_ascii_case(acl::DISABLED));
    }

    /// The most specific entry decides: a whole name, or else the longest prefix.
    fn decision(&self, resource: &str, action: &str, from: IpAddr) -> Option<&str> {
        let applies = |entry: &&AclEntry| {
            entry
                .resource
                .strip_suffix('*')
                .map_or(entry.resource == resource, |start| resource.starts_with(start))
                && entry.actions.iter().any(|listed| listed == action || listed == "All")
                && (entry.source_ips.is_empty()
                    || entry.source_ips.iter().any(|range| is_within(from, range)))
        };
        let rank = |entry: &&AclEntry| (!entry.resource.ends_with('*'), entry.resource.len());
        self.entries.values().filter(applies).max_by_key(rank).map(|entry| entry.decision.as_str())
    }
}

impl Users {
    pub fn new(settings: &MockClusterBuilder) -> Self {
        let users = settings.users.iter();
        Self(users.map(|(name, secret)| (name.clone(), Account::new(secret.0.clone(), true))).collect())
    }

    pub fn serve(&mut self, frame: &Frame) -> Answer<Frame> {
        match frame.header.code {
            CreateUser::CODE => decoded(frame, |CreateUser { name, user }| match &user.password {
                _ if self.0.contains_key(&name) => deny("The user is existed"),
                _ if self.0.len() >= MOST => {
                    Err(Refusal::system(format!("the mock has at most {MOST} users")))
                }
                None => deny("password can not be blank"),
                Some(_) => {
                    self.0.entry(name).or_insert(Account::new(String::new(), false)).update(user);
                    Ok(())
                }
            }),
            UpdateUser::CODE => decoded(frame, |UpdateUser { name, user }| {
                self.0
                    .get_mut(&name)
                    .map(|account| account.update(user))
                    .map_or(deny("The user is not exist"), Ok)
            }),
            DeleteUser::CODE => decoded(frame, |DeleteUser { name }| {
                self.0.remove(&name);
                Ok(())
            }),
            ListUsers::CODE => Ok(Listing(self.0.iter().map(describe_user).collect()).to_response()),
            PutAcl::CODE => decoded(frame, |request| self.put_acl(request)),
            DeleteAcl::CODE => decoded(frame, |DeleteAcl { subject, resource, .. }| {
                let entries = &mut self.subject(&subject)?.entries;
                if entries.is_empty() {
                    return deny("The acl is not exist.");
                }
                entries.retain(|listed, _| !resource.is_empty() && *listed != resource);
                Ok(())
            }),
            ListAcls::CODE => Ok(Listing(self.0.iter().filter_map(describe_acl).collect()).to_response()),
            other => Err(Refusal::new(code::NOT_SUPPORTED, format!("request type {other} not supported"))),
        }
    }

    fn subject(&mut self, subject: &str) -> Answer<&mut Account> {
        let account = subject.strip_prefix(acl::USER_PREFIX).and_then(|name| self.0.get_mut(name));
        account.map_or_else(|| deny(format!("The subject of {subject} is not exist.")), Ok)
    }

    fn put_acl(&mut self, request: PutAcl) -> Answer {
        let entries = &mut self.subject(&request.subject)?.entries;
        for mut entry in request.acl.policies.into_iter().flat_map(|policy| policy.entries) {
            let known =
                |name: &String| acl::ACTIONS.into_iter().find(|known| known.eq_ignore_ascii_case(name));
            entry.actions = entry.actions.iter().filter_map(known).map(Into::into).collect();
            if entry.actions.is_empty() {
                return deny("The actions is empty.");
            }
            if entries.len() >= MOST {
                return Err(Refusal::system(format!("a user of the mock has at most {MOST} policies")));
            }
            entries.insert(entry.resource.clone(), entry);
        }
        Ok(())
    }
}

fn describe_user((name, account): (&String, &Account)) -> User {
    User {
        username: name.clone(),
        password: Some(account.secret.clone()),
        user_type: Some(if account.is_super { acl::SUPER } else { acl::NORMAL }.into()),
        user_status: Some(if account.is_enabled { acl::ENABLED } else { acl::DISABLED }.into()),
    }
}

fn describe_acl((name, account): (&String, &Account)) -> Option<Acl> {
    let policy =
        AclPolicy { policy_type: acl::CUSTOM.into(), entries: account.entries.values().cloned().collect() };
    (!policy.entries.is_empty())
        .then(|| Acl { subject: format!("{}{name}", acl::USER_PREFIX), policies: vec![policy] })
}

impl State {
    /// Checks a request's signature, and then its user's policies.
    pub fn admit(&self, role: Role, frame @ Frame { header, body }: &Frame, from: IpAddr) -> Answer {
        let Some(user) = header.fields.get(signing::ACCESS_KEY) else {
            return deny("username cannot be null.");
        };
        let Some(account) = self.users[role as usize].0.get(user) else {
            return deny(format!("User:{user} is not found."));
        };
        if !account.is_enabled {
            return deny(format!("User:{user} is disabled."));
        }
        let expected = signing::signature(&header.fields, std::slice::from_ref(body), &account.secret);
        if header.fields.get(signing::SIGNATURE) != Some(&expected) {
            return deny("check signature failed.");
        }
        for (resource, action) in if account.is_super { Vec::new() } else { self.needs(frame) } {
            let why = match account.decision(&resource, action, from) {
                Some(acl::ALLOW) => continue,
                Some(_) => "the decision is deny",
                None => "no matched policies",
            };
            return deny(format!("User:{user} has no permission to access {resource} from {from}, {why}."));
        }
        Ok(())
    }

    /// The actions that a request takes on resources. Only sending, receiving and changes are checked.
    fn needs(&self, Frame { header, .. }: &Frame) -> Vec<(String, &'static str)> {
        let field =
            |names: &[&str]| names.iter().find_map(|name| header.fields.get(name)).unwrap_or_default();
        let group = |action| (format!("Group:{}", field(&["consumerGroup", "groupName", "group"])), action);
        let topic = |action| match field(&["b", "topic"]) {
            retry if retry.starts_with(names::RETRY_PREFIX) => {
                (retry.replacen(names::RETRY_PREFIX, "Group:", 1), "Sub")
            }
            topic => (format!("Topic:{topic}"), action),
        };
        let cluster = |action| (format!("Cluster:{}", self.cluster()), action);
        match header.code {
            SendMessage::CODE | SendMessage::CODE_V1 | SendMessage::CODE_BATCH => vec![topic("Pub")],
            Pull::CODE | Pull::CODE_LITE | Pop::CODE => vec![topic("Sub"), group("Sub")],
            PutTopic::CODE => vec![topic("Create")],
            DeleteTopic::CODE => vec![topic("Delete")],
            DeleteGroup::CODE => vec![group("Delete")],
            ListUsers::CODE | ListAcls::CODE => vec![cluster("Get")],
            CreateUser::CODE..=DeleteAcl::CODE => vec![cluster("Update")],
            _ => Vec::new(),
        }
    }
}
