//! The clients that have announced their settings, by client id.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::grpc::*;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::call::Context;
use super::check::{self, name, require};
use super::leases::Renewals;
use super::{Answer, Process, internal, ok, receive, refusal, settings};

const HEARTBEAT_EXPIRY: Duration = Duration::from_secs(120);
const MAX_CLIENTS: usize = 10_000;
const MAX_SETTINGS_BYTES: usize = 256 << 10;
const LANGUAGES: &str = "JAVA CPP DOTNET PYTHON DELPHI ERLANG RUBY OTHER HTTP GO PHP OMS RUST NODE_JS";

pub(super) type Clients = BTreeMap<String, Client>;

#[derive(Clone)]
pub(super) struct Client {
    /// As the client sent them.
    pub settings: Arc<Settings>,
    /// Its latest telemetry stream.
    pub commands: mpsc::Sender<TelemetryCommand>,
    pub renewals: Arc<Renewals>,
    seen: Instant,
}

impl Client {
    fn is_alive(&self) -> bool {
        self.seen.elapsed() <= HEARTBEAT_EXPIRY
    }

    pub fn publishes(&self, topic: &str) -> bool {
        self.settings.publishing.iter().flat_map(|publishing| &publishing.topics).any(|own| own.name == topic)
    }

    /// Best effort.
    pub fn tell(&self, command: TelemetryCommand) {
        let _stream_may_be_full_or_gone = self.commands.try_send(command);
    }
}

fn unknown_client() -> Status {
    refusal(status::UNKNOWN_CLIENT, "cannot find client settings for this client")
}

impl Process {
    pub fn client(&self, id: &str) -> Option<Client> {
        self.clients.lock().get(id).filter(|client| client.is_alive()).cloned()
    }

    pub fn clients_where(&self, is_wanted: impl Fn(&Client) -> bool) -> Vec<Client> {
        self.clients
            .lock()
            .values()
            .filter(|client| client.is_alive() && is_wanted(client))
            .cloned()
            .collect()
    }

    pub fn subscribed_topics(&self, group: &str) -> Vec<String> {
        let consumers = self.clients_where(|client| !client.commands.is_closed());
        let subscriptions = consumers.iter().filter_map(|client| client.settings.subscription.as_ref());
        let entries =
            subscriptions.filter(|own| name(&own.group) == group).flat_map(|own| &own.subscriptions);
        entries.map(|entry| name(&entry.topic).to_owned()).collect()
    }

    pub fn ask_to_reconnect(&self) {
        for client in self.clients_where(|_| true) {
            client.tell(TelemetryCommand { reconnect: Some(Nonce::default()), ..Default::default() });
        }
    }

    /// A group that cannot be read counts as one with the defaults.
    pub async fn complete(self: &Arc<Self>, settings: &Settings) -> Settings {
        let group = match &settings.subscription {
            Some(subscription) => self.group(name(&subscription.group)).await,
            None => None,
        };
        settings::complete(settings.clone(), &group.unwrap_or_default())
    }
}

impl Context {
    pub async fn announce(
        &self,
        settings: Settings,
        commands: mpsc::Sender<TelemetryCommand>,
    ) -> Answer<TelemetryCommand> {
        let is_small = prost::Message::encoded_len(&settings) <= MAX_SETTINGS_BYTES;
        require(is_small, status::PAYLOAD_TOO_LARGE, "the mock takes settings of up to 256 KiB")?;
        self.register(&settings).await?;
        let completed = self.process.complete(&settings).await;

        let mut clients = self.process.clients.lock();
        let renewals = clients.remove(self.client_id()).map(|old| old.renewals).unwrap_or_default();
        if clients.len() >= MAX_CLIENTS {
            clients.retain(|_, client| client.is_alive());
        }
        require(clients.len() < MAX_CLIENTS, status::TOO_MANY_REQUESTS, "the mock takes 10,000 clients")?;
        let client = Client { settings: Arc::new(settings), commands, renewals, seen: Instant::now() };
        clients.insert(self.client_id().into(), client);
        self.process.shared.changed.notify_waiters();
        Ok(TelemetryCommand { status: ok(), settings: Some(completed), ..Default::default() })
    }

    /// Checks settings, when they are announced and again with each heartbeat.
    async fn register(&self, settings: &Settings) -> Answer {
        let language = self.metadata(header::LANGUAGE);
        if !LANGUAGES.split(' ').any(|known| known == language) {
            return Err(internal(format!("the language {language:?} is none of {LANGUAGES}")));
        }
        if let Some(Publishing { topics, .. }) = &settings.publishing {
            topics.iter().try_for_each(|topic| check::topic(&Some(topic.clone())).map(drop))?;
            self.process.stand_in_for_producer(topics).await;
            return Ok(());
        }
        let neither =
            || refusal(status::BAD_REQUEST, "there is no publishing or subscription data in settings");
        let subscription = settings.subscription.as_ref().ok_or_else(neither)?;
        let group = check::group(&subscription.group)?;
        let is_lite = match settings.client_type() {
            ClientType::PushConsumer | ClientType::SimpleConsumer => false,
            ClientType::LitePushConsumer => true,
            other => return Err(internal(format!("Client type is not consumer, type: {other:?}"))),
        };
        subscription.subscriptions.iter().try_for_each(|entry| receive::tags(&entry.expression).map(drop))?;
        let config = self.existing_group(group).await?;
        match (settings::lite_parent(&config), subscription.subscriptions.first()) {
            (None, _) if is_lite => {
                Err(refusal(status::ILLEGAL_GROUP, format!("regular group cannot use LITE mode: {group}")))
            }
            (Some(_), _) if !is_lite => {
                Err(refusal(status::ILLEGAL_GROUP, format!("lite group must use LITE mode: {group}")))
            }
            (Some(_), Some(entry)) => self.lite_group(group, name(&entry.topic)).await.map(drop),
            _ => Ok(()),
        }
    }

    pub async fn heartbeat(&self, beat: Heartbeat) -> Answer<StatusReply> {
        let client = self.process.client(self.client_id()).ok_or_else(unknown_client)?;
        require(
            client.settings.client_type() != ClientType::Unspecified,
            status::UNKNOWN_CLIENT,
            "no client type",
        )?;
        if client.settings.subscription.is_some() {
            check::group(&beat.group)?;
        }
        self.register(&client.settings).await?;
        if let Some(client) = self.process.clients.lock().get_mut(self.client_id()) {
            client.seen = Instant::now();
        }
        Ok(StatusReply { status: ok() })
    }

    pub async fn terminate(&self, notice: Terminate) -> Answer<StatusReply> {
        self.leave_lite_topics().await;
        let client = self.process.clients.lock().remove(self.client_id());
        let client = client.filter(Client::is_alive).ok_or_else(unknown_client)?;
        if client.settings.subscription.is_some() {
            check::group(&notice.group)?;
        }
        self.process.give_back(client.renewals.take_all().await).await;
        Ok(StatusReply { status: ok() })
    }
}
