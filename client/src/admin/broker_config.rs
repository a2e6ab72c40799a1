//! Brokers' own settings.

use std::collections::BTreeMap;
use std::fmt::Write;

use liftmq_remoting::protocol::command::{GetBrokerConfig, UpdateBrokerConfig};

use super::fan_out::{Partial, Server, ask_each};
use super::{Admin, Session};
use crate::model::{Error, ErrorKind, Result};

/// Stands for a value that may hold a secret.
const HIDDEN: &str = "<hidden>";
/// Parts of the names of such settings, in lower case.
const SECRET_WORDS: [&str; 7] =
    ["password", "secret", "credential", "token", "authenticationuser", "exporterheader", "socksproxy"];
/// Two servers cannot share a value of these.
const IDENTITY: [&str; 7] =
    ["brokerName", "brokerId", "brokerIP1", "brokerIP2", "listenPort", "haListenPort", "dLegerSelfId"];

pub(super) type Config = BTreeMap<String, String>;

/// The settings of a broker's master, or of one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerConfig {
    /// The broker's name.
    pub broker: String,
    /// 0 for the master.
    pub id: i64,
    /// The server's address.
    pub address: String,
    /// By Apache's names. A value that may hold a secret is `<hidden>`.
    pub settings: BTreeMap<String, String>,
}

/// New values for brokers' settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BrokerSettings {
    values: Config,
    brokers: Vec<String>,
}

impl BrokerSettings {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one, by Apache's name for it, such as `fileReservedTime`.
    pub fn set(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.values.insert(name.into(), value.as_ref().trim().into());
        self
    }

    /// Applies them to this broker's master and replicas or, given an address, to that one server. It can
    /// be repeated. Default: every server.
    pub fn on_broker(mut self, broker: impl Into<String>) -> Self {
        self.brokers.push(broker.into());
        self
    }
}

/// What happens to one setting on one server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingChange {
    /// The broker's name.
    pub broker: String,
    /// The server's address.
    pub address: String,
    /// The setting.
    pub name: String,
    /// Its value before.
    pub from: String,
    /// Its value afterwards.
    pub to: String,
}

fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word)) && !matches!(value, "true" | "false")
}

/// A broker gives a value back in its own spelling, such as `1.0` for `1`.
fn is_same(one: &str, other: &str) -> bool {
    let is_fraction = one.contains('.') || other.contains('.');
    one == other || (is_fraction && one.parse::<f64>().is_ok_and(|number| other.parse() == Ok(number)))
}

/// A broker confirms a name that it does not know, and reads any word but `true` as false.
fn checked(config: &Config, name: &str, value: &str) -> Result<String, String> {
    let Some(old) = config.get(name) else {
        let alike = config.keys().find(|known| known.eq_ignore_ascii_case(name));
        let hint = alike.map(|known| format!("; there is {known}")).unwrap_or_default();
        return Err(format!("there is no setting {name:?}{hint}"));
    };
    let is_switch = |text: &str| text.to_lowercase().parse::<bool>().is_ok();
    match value {
        _ if is_secret(name, old) => {
            Err(format!("{name} may hold a secret, so change it in the broker's file"))
        }
        _ if value.contains(char::is_control) => Err(format!("the value of {name} has a control character")),
        _ if is_switch(old) && is_switch(value) => Ok(value.to_lowercase()),
        _ if is_switch(old) => Err(format!("{name} is true or false, not {value:?}")),
        _ => Ok(value.into()),
    }
}

/// A Java properties file, which the broker reads as Latin-1.
fn properties(changes: &[SettingChange]) -> String {
    let mut text = String::new();
    for SettingChange { name, to, .. } in changes {
        text.extend([name, "="]);
        for unit in to.encode_utf16() {
            match u8::try_from(unit).map(char::from) {
                Ok(plain @ ' '..='~') if plain != '\\' => text.push(plain),
                _ => write!(text, "\\u{unit:04x}").expect("a string takes any write"),
            }
        }
        text.push('\n');
    }
    text
}

impl Admin {
    /// The settings of every master and replica, by name and id.
    pub async fn broker_configs(&self) -> Result<Partial<Vec<BrokerConfig>>> {
        let session = self.0.lifecycle.running("read brokers' settings")?;
        let ask = |Server { broker, id, address }| async move {
            let mut settings = session.config(&address).await?;
            for (name, value) in &mut settings {
                if !value.is_empty() && is_secret(name, value) {
                    *value = HIDDEN.into();
                }
            }
            Ok(BrokerConfig { broker: broker.name.to_string(), id, address: address.to_string(), settings })
        };
        ask_each(&session.servers(&[]).await?, ask).await
    }

    /// What [`update_brokers`](Self::update_brokers) would change now.
    pub async fn preview_update_brokers(&self, settings: &BrokerSettings) -> Result<Vec<SettingChange>> {
        let session = self.0.lifecycle.running("change brokers' settings")?;
        let servers = session.servers(&settings.brokers).await?;
        if let Some(name) =
            IDENTITY.iter().find(|name| servers.len() > 1 && settings.values.contains_key(**name))
        {
            return Err(Error::invalid(format!("{name} tells servers apart, so name one by its address")));
        }
        let plan = |server: Server| async move {
            let (config, mut changes) = (session.config(&server.address).await?, Vec::new());
            for (name, value) in &settings.values {
                let to = checked(&config, name, value).map_err(Error::invalid)?;
                changes.extend(server.change(name, &config[name], to));
            }
            Ok(changes)
        };
        Ok(ask_each(&servers, plan).await?.complete()?.concat())
    }

    /// Changes brokers' settings, and returns those that were different. It changes nothing unless every
    /// server answers and has each setting, and fails if one does not then show the new value.
    ///
    /// A broker writes them to its file. It acts on some only when it next starts.
    pub async fn update_brokers(&self, settings: &BrokerSettings) -> Result<Vec<SettingChange>> {
        let changes = self.preview_update_brokers(settings).await?;
        let session = self.0.lifecycle.running("change brokers' settings")?;
        let update = |server: Server| {
            let own =
                Vec::from_iter(changes.iter().filter(|change| *change.address == *server.address).cloned());
            async move { session.change_config(&server.address, &own).await }
        };
        ask_each(&session.servers(&settings.brokers).await?, update).await?.complete()?;
        Ok(changes)
    }
}

impl Server {
    /// Nothing if the value stays.
    pub(super) fn change(&self, name: &str, from: &str, to: String) -> Option<SettingChange> {
        let (broker, address) = (self.broker.name.to_string(), self.address.to_string());
        (!is_same(from, &to)).then(|| SettingChange {
            broker,
            address,
            name: name.into(),
            from: from.into(),
            to,
        })
    }
}

impl Session {
    /// With the secrets.
    pub(super) async fn config(&self, address: &str) -> Result<Config> {
        let text = self.instance.remoting.call(address, &GetBrokerConfig {}).await?;
        let text = String::from_utf8_lossy(&text);
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// A broker also confirms a value that it cannot read, and keeps the old one.
    pub(super) async fn change_config(&self, address: &str, changes: &[SettingChange]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.instance
            .remoting
            .call(address, &UpdateBrokerConfig { changes: properties(changes).into() })
            .await?;
        let config = self.config(address).await?;
        let kept = changes.iter().filter_map(|SettingChange { name, to, .. }| {
            let now = config.get(name).filter(|now| !is_same(now, to))?;
            Some(format!("{address} did not take {to:?} for {name}, which is {now:?}"))
        });
        match Vec::from_iter(kept) {
            kept if kept.is_empty() => Ok(()),
            kept => Err(Error::new(ErrorKind::Refused, kept.join("; "))),
        }
    }
}
