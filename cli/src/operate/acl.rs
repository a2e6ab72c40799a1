//! `liftmq acl`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use liftmq::admin::{Action, Policy, Resource, UserInfo, UserSettings};

use super::{Consent, Operator};
use crate::connection::{MAX_FILE_BYTES, read_text};
use crate::failure::{Result, failed, usage};
use crate::table::{Style, Table};

#[derive(Args)]
#[command(
    after_help = "It works on every master and replica, under ACL 2.0 or 1.0. No flag takes a secret, and \
    none is shown."
)]
pub struct Acl {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    style: Style,
}

#[derive(Subcommand)]
enum Command {
    /// List the users
    Users,
    /// List what each user is allowed and denied
    Policies {
        /// Only this user
        user: Option<String>,
    },
    /// Create a user, who may at first do nothing
    Create {
        /// The user, whose name is its access key
        user: String,
        /// A file that holds its secret, or - for stdin
        #[arg(long, value_name = "FILE")]
        new_secret_file: PathBuf,
        /// Let it do everything
        #[arg(long = "super")]
        is_super: bool,
    },
    /// Change a user, and keep what is not named
    Update(Update),
    /// Delete a user and its policies
    Delete {
        /// The user
        user: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Allow a user actions on resources, in place of its policies for those
    Allow(Rule),
    /// Deny a user actions on resources, in place of its policies for those
    Deny(Rule),
    /// Take away a user's policies for resources
    Revoke(Resources),
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
struct Update {
    /// The user
    user: String,
    /// A file that holds its new secret, or - for stdin
    #[arg(long, group = "change", value_name = "FILE")]
    new_secret_file: Option<PathBuf>,
    /// Whether it may do everything
    #[arg(long = "super", group = "change", value_name = "BOOL")]
    is_super: Option<bool>,
    /// Whether brokers accept it (ACL 2.0)
    #[arg(long, group = "change", value_name = "BOOL")]
    enabled: Option<bool>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
#[command(group = ArgGroup::new("resource").required(true).multiple(true))]
struct Resources {
    /// The user
    user: String,
    /// A topic, '*', or under ACL 2.0 a prefix such as 'orders*'; repeatable
    #[arg(short, long, group = "resource")]
    topic: Vec<String>,
    /// A consumer group, likewise; repeatable
    #[arg(short, long, group = "resource")]
    group: Vec<String>,
    /// A cluster's own settings and status (ACL 2.0); repeatable
    #[arg(long, group = "resource", value_name = "CLUSTER")]
    cluster_resource: Vec<String>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
struct Rule {
    #[command(flatten)]
    resources: Resources,
    /// The actions, joined by commas. ACL 1.0 has only the first three, and denies only all
    #[arg(short, long, required = true, value_enum, value_delimiter = ',', ignore_case = true)]
    actions: Vec<Verb>,
    /// Only for clients at this address or in this range, such as 10.0.0.0/8 (ACL 2.0); repeatable
    #[arg(long, value_name = "IP")]
    source: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Verb {
    All,
    Pub,
    Sub,
    Create,
    Update,
    Delete,
    Get,
    List,
}

impl From<Verb> for Action {
    fn from(verb: Verb) -> Self {
        match verb {
            Verb::All => Self::All,
            Verb::Pub => Self::Pub,
            Verb::Sub => Self::Sub,
            Verb::Create => Self::Create,
            Verb::Update => Self::Update,
            Verb::Delete => Self::Delete,
            Verb::Get => Self::Get,
            Verb::List => Self::List,
        }
    }
}

fn read_secret(path: &Path) -> Result<String> {
    if path.as_os_str() == "-" && std::io::stdin().is_terminal() {
        return usage("a terminal would show the secret as it is typed; use a file or a pipe");
    }
    Ok(read_text(path, MAX_FILE_BYTES)?.trim_end_matches(['\r', '\n']).into())
}

/// What the servers have under this name.
async fn find(with: &Operator, user: &str) -> Result<Vec<UserInfo>> {
    let mut users = with.take(with.admin.users().await)?;
    users.retain(|found| found.name == user);
    Ok(users)
}

async fn require(with: &Operator, user: &str) -> Result {
    if find(with, user).await?.is_empty() { failed(format!("user {user} does not exist")) } else { Ok(()) }
}

impl Acl {
    pub async fn run(self, with: &Operator) -> Result {
        match self.command {
            Command::Users => {
                let users = with.take(with.admin.users().await)?.into_iter();
                let rows = users.map(|user| {
                    row![user.name, user.is_super, user.enabled, user.trusted_addresses, user.servers]
                });
                Table::new("user super enabled trusted_addresses servers", rows).print(self.style)
            }
            Command::Policies { user } => policies(with, user.as_deref(), self.style).await,
            Command::Create { user, new_secret_file, is_super } => {
                let settings =
                    UserSettings::new().secret(read_secret(&new_secret_file)?).super_user(is_super);
                if !find(with, &user).await?.is_empty() {
                    return failed(format!(
                        "user {user} exists; change it, or add it where it is missing, with `liftmq acl update`"
                    ));
                }
                with.admin.update_user(&user, &settings).await?;
                note!("created user {user} on {}", with.target);
                Ok(())
            }
            Command::Update(update) => update.run(with).await,
            Command::Delete { user, consent } => {
                require(with, &user).await?;
                consent.ask(
                    with,
                    &format!("This deletes user {user}, and shuts out the clients that sign as it."),
                )?;
                with.admin.delete_user(&user).await?;
                note!("deleted user {user}");
                Ok(())
            }
            Command::Allow(rule) => rule.run(with, "allows", Policy::allow, self.style).await,
            Command::Deny(rule) => rule.run(with, "denies", Policy::deny, self.style).await,
            Command::Revoke(resources) => {
                let user = &resources.user;
                for resource in
                    resources.confirmed(with, &format!("takes away the policies of {user} for")).await?
                {
                    with.admin.delete_policy(user, &resource).await?;
                }
                policies(with, Some(user), self.style).await
            }
        }
    }
}

async fn policies(with: &Operator, user: Option<&str>, style: Style) -> Result {
    if let Some(user) = user {
        require(with, user).await?;
    }
    let mut policies = with.take(with.admin.policies().await)?;
    policies.retain(|policy| user.is_none_or(|user| user == policy.user));
    let rows = policies.into_iter().map(|policy| {
        let decision = if policy.allows { "allow" } else { "deny" };
        row![policy.user, policy.resource, decision, policy.actions, policy.sources, policy.servers]
    });
    Table::new("user resource decision actions sources servers", rows).print(style)
}

impl Update {
    async fn run(self, with: &Operator) -> Result {
        let (user, secret) = (&self.user, self.new_secret_file.as_deref().map(read_secret).transpose()?);
        let changes = [
            secret.as_ref().map(|_| "shuts out the clients that have its old secret"),
            self.is_super.map(|is| if is { "lets it do everything" } else { "holds it to its policies" }),
            self.enabled.map(|is| if is { "enables it" } else { "disables it" }),
        ];
        let mut settings = secret.into_iter().fold(UserSettings::new(), UserSettings::secret);
        settings = self.is_super.into_iter().fold(settings, UserSettings::super_user);
        settings = self.enabled.into_iter().fold(settings, UserSettings::enabled);
        require(with, user).await?;
        let changes = Vec::from_iter(changes.into_iter().flatten()).join(", and ");
        self.consent.ask(with, &format!("This changes user {user}: it {changes}."))?;
        with.admin.update_user(user, &settings).await?;
        note!("updated user {user}");
        Ok(())
    }
}

impl Resources {
    async fn confirmed(&self, with: &Operator, doing: &str) -> Result<Vec<Resource>> {
        let (topics, groups) = (self.topic.iter().cloned(), self.group.iter().cloned());
        let clusters = self.cluster_resource.iter().cloned().map(Resource::Cluster);
        let all =
            Vec::from_iter(topics.map(Resource::Topic).chain(groups.map(Resource::Group)).chain(clusters));
        require(with, &self.user).await?;
        let names = Vec::from_iter(all.iter().map(ToString::to_string)).join(", ");
        self.consent.ask(with, &format!("This {doing} {names}."))?;
        Ok(all)
    }
}

impl Rule {
    async fn run(
        self,
        with: &Operator,
        verb: &str,
        policy: fn(Resource, Vec<Action>) -> Policy,
        style: Style,
    ) -> Result {
        let (user, actions) =
            (&self.resources.user, Vec::from_iter(self.actions.into_iter().map(Action::from)));
        let names = Vec::from_iter(actions.iter().map(ToString::to_string)).join(", ");
        let doing = format!("{verb} {user} {names}, in place of any other policy for");
        for resource in self.resources.confirmed(with, &doing).await? {
            let policy = self.source.iter().fold(policy(resource, actions.clone()), Policy::source);
            with.admin.set_policy(user, &policy).await?;
        }
        policies(with, Some(user), style).await
    }
}
