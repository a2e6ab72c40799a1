//! Keeps a node's table in step with the topic of definitions, and the topic ahead of its retention.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use liftmq::{PullConsumer, Queue, Received, StartFrom};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::definition::Definition;
use super::http::Http;
use super::seal::Keys;
use super::table::{Changes, Hook, Stored, Table};
use super::{WebhookSettings, file};
use crate::model::{Error, ErrorKind, NodeEvent, Result, clock};
use crate::presence::Presence;
use crate::transport::{Coalesced, STRAGGLER_WAIT, Transport, Watched, reader, without_stragglers};

/// These keep a record far below a broker's 4 MiB.
const WEBHOOKS_PER_RECORD: usize = 100;
const DELETIONS_PER_RECORD: usize = 2000;
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Nodes wait a random part of this before a check, so that mostly one stores what is at risk.
const STAGGER: Duration = Duration::from_secs(1);

pub(crate) struct Topics {
    definitions: String,
    pub(super) retries: String,
    pub(super) standard_retries: String,
    pub(super) dead_letters: String,
}

impl Topics {
    pub fn needed_at_start(&self) -> [&String; 3] {
        [&self.definitions, &self.retries, &self.dead_letters]
    }
}

/// The offsets that each queue holds, for the brokers that have answered.
type Ranges = Arc<[(Queue, Range<u64>)]>;

pub(crate) struct Store {
    pub topics: Topics,
    pub(super) transport: Arc<Transport>,
    pub(super) settings: Arc<WebhookSettings>,
    pub(super) http: Http,
    presence: Arc<Presence>,
    keys: Keys,
    table: Watched<Table>,
    reader: OnceLock<PullConsumer>,
    /// The offset that comes next in each queue.
    progress: Watched<BTreeMap<Queue, u64>>,
    catch_ups: Coalesced<Result<Ranges>>,
    has_opened_any: AtomicBool,
    /// Why the first record that could not be opened could not.
    first_unopened: OnceLock<Error>,
    is_file_behind: Notify,
    file_turn: Arc<tokio::sync::Mutex<()>>,
    /// Many deliveries can hear a `410` at once, and only the first acts on it.
    disabling_turn: tokio::sync::Mutex<()>,
}

impl Store {
    pub async fn new(
        transport: &Arc<Transport>,
        presence: &Arc<Presence>,
        settings: WebhookSettings,
    ) -> Result<Arc<Self>> {
        settings.check()?;
        let (keys, mut table) =
            (Keys::new(&transport.settings.bus, &settings.keys)?, Table::new(settings.concurrency));
        if let Some(path) = &settings.file
            && let Some(record) = file::read(path).await?
        {
            table.merge(keys.open(&path.display().to_string(), &record)?.changes, None);
        }
        let kinds = ["webhooks", "webhook-retries", "standard-webhook-retries", "webhook-dead-letters"];
        let [definitions, retries, standard_retries, dead_letters] =
            kinds.map(|kind| transport.settings.name_of(kind));
        let settings = Arc::new(settings);
        Ok(Arc::new(Self {
            topics: Topics { definitions, retries, standard_retries, dead_letters },
            transport: transport.clone(),
            presence: presence.clone(),
            http: Http::new(transport, &settings)?,
            table: Watched::new(table),
            reader: OnceLock::new(),
            progress: Watched::default(),
            catch_ups: Coalesced::default(),
            has_opened_any: AtomicBool::new(false),
            first_unopened: OnceLock::new(),
            is_file_behind: Notify::new(),
            file_turn: Arc::default(),
            disabling_turn: tokio::sync::Mutex::default(),
            keys,
            settings,
        }))
    }

    pub(super) async fn start(self: &Arc<Self>) -> Result<()> {
        let reading = self.clone();
        let read = move |record: &Received| reading.read(record);
        let reader =
            reader::start(&self.transport, &self.topics.definitions, "*", StartFrom::First, read).await?;
        self.reader.get_or_init(|| reader);
        self.catch_up().await?;
        if !self.has_opened_any.load(Ordering::Relaxed) {
            // Such a node would take its share of the events, and deliver them to nobody.
            if let Some(error) = self.first_unopened.get() {
                return Err(error.clone());
            }
            // Leaves the next node something to try its key on.
            self.write(&Changes::default()).await?;
        }
        self.refresh().await?;
        self.save().await?;
        self.transport.tasks.spawn(self.clone().keep_refreshing());
        self.transport.tasks.spawn_to_end(self.clone().keep_saving());
        Ok(())
    }

    pub(super) fn hook(&self, id: &str) -> Option<Arc<Hook>> {
        self.table.read().hook(id)
    }

    pub(super) fn was_deleted(&self, id: &str) -> bool {
        self.table.read().was_deleted(id)
    }

    pub(super) fn hooks(&self) -> Vec<Arc<Hook>> {
        self.table.read().hooks().cloned().collect()
    }

    pub(super) fn hooks_for(&self, path: &[&str]) -> Vec<Arc<Hook>> {
        self.table
            .read()
            .hooks()
            .filter(|hook| hook.target.pattern.capture(path).is_some())
            .cloned()
            .collect()
    }

    /// Waits until there is a standard webhook, and returns when the oldest was created.
    pub(super) async fn first_standard_webhook(&self) -> u64 {
        let oldest = |table: &Table| {
            let definitions = table.hooks().map(|hook| &hook.definition);
            definitions
                .filter(|definition| definition.is_standard)
                .map(|definition| definition.created_at)
                .min()
        };
        self.table.wait_for(|table| oldest(table).is_some()).await;
        oldest(&self.table.read()).unwrap_or_else(clock::now)
    }

    fn read(&self, record: &Received) {
        let (queue, offset) = (record.queue().clone(), record.offset());
        match self.keys.open(&format!("offset {offset} of {queue}"), record.body()) {
            Ok(opened) => {
                self.has_opened_any.store(true, Ordering::Relaxed);
                // One under a key that is on its way out needs storing again.
                let copy = Stored { queue: queue.clone(), offset, stored_at: record.stored_at() };
                if self
                    .table
                    .modify(|table| table.merge(opened.changes, opened.is_under_first_key.then_some(&copy)))
                {
                    self.is_file_behind.notify_one();
                }
            }
            Err(error) => {
                // After a change of key, many records are under one that this node lacks.
                if self.first_unopened.set(error.clone()).is_ok() || error.kind() == ErrorKind::Decode {
                    self.transport.reporter.error(error);
                }
            }
        }
        self.progress.modify(|progress| progress.insert(queue, offset + 1));
    }

    /// Returns once this node has read all that the brokers had when it was called.
    pub(super) async fn catch_up(&self) -> Result<Ranges> {
        let reader = self.reader.get().expect("the store has started");
        let ask = |queue: Queue| async move { reader.range(&queue).await.map(|range| (queue, range)) };
        let caught_up = async {
            let ranges = self.on_each_broker(reader.assignment(), ask).await?;
            let filled = ranges.iter().filter(|(_, range)| !range.is_empty());
            self.read_up_to(filled.map(|(queue, range)| (queue.clone(), range.end)).collect()).await?;
            Ok(ranges.into())
        };
        self.catch_ups.run(caught_up).await
    }

    /// Every broker has every record, so one that does not answer is not missed.
    async fn on_each_broker<T, F>(
        &self,
        mut queues: Vec<Queue>,
        request: impl Fn(Queue) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T, liftmq::Error>>,
    {
        if queues.iter().any(Queue::is_healthy) {
            queues.retain(Queue::is_healthy);
        }
        let text = format!("topic {} has no queue to use", self.topics.definitions);
        let (mut answers, mut failure) = (Vec::new(), Error::new(ErrorKind::Transport, text));
        for result in
            without_stragglers(Vec::from_iter(queues.into_iter().map(request)), STRAGGLER_WAIT).await
        {
            match result {
                Ok(answer) => answers.push(answer),
                Err(error) => failure = Error::client(error),
            }
        }
        if answers.is_empty() { Err(failure) } else { Ok(answers) }
    }

    async fn read_up_to(&self, ends: Vec<(Queue, u64)>) -> Result<()> {
        let is_there =
            |progress: &BTreeMap<_, _>| ends.iter().all(|(queue, end)| progress.get(queue) >= Some(end));
        let limit = self.transport.settings.send_timeout;
        timeout(limit, self.progress.wait_for(is_there)).await.map_err(|_| {
            let text = format!("cannot read topic {} to its end within {limit:?}", self.topics.definitions);
            Error::new(ErrorKind::Transport, text)
        })
    }

    pub(super) async fn put(&self, definition: Definition) -> Result<()> {
        self.change(&Changes::new([definition], BTreeMap::new())).await
    }

    pub(super) async fn change(&self, changes: &Changes) -> Result<()> {
        self.write(changes).await?;
        self.save().await.map_err(|error| error.context("the brokers have the change"))
    }

    /// Does nothing if the webhook has been disabled or enabled since `hook` was read.
    pub(super) async fn disable(&self, hook: &Hook, reason: &str) -> Result<()> {
        let (_turn, webhook) = (self.disabling_turn.lock().await, hook.definition.id.clone());
        let current =
            self.hook(&webhook).filter(|it| it.definition.switched_at == hook.definition.switched_at);
        if let Some(current) = current {
            self.write(&Changes::new([current.definition.switched(Some(reason.into()))], BTreeMap::new()))
                .await?;
            self.transport.reporter.report(NodeEvent::WebhookDisabled { webhook, reason: reason.into() });
        }
        Ok(())
    }

    /// Stores a record on every broker that will take it, and waits until it can be read.
    async fn write(&self, changes: &Changes) -> Result<()> {
        let (topic, record, bulk) =
            (&self.topics.definitions, &self.keys.seal(changes), &self.transport.bulk);
        let mut queues = bulk.queues(topic).await.map_err(Error::client)?;
        queues.dedup_by(|queue, earlier| queue.broker() == earlier.broker());
        let send = |queue| async move {
            let receipt = bulk.send(liftmq::Message::new(topic, record.clone()).queue(queue)).await?;
            Ok((receipt.queue().clone(), receipt.offset() + 1))
        };
        self.read_up_to(self.on_each_broker(queues, send).await?).await
    }

    /// Stores again whatever the brokers have lost, or may soon.
    async fn refresh(&self) -> Result<()> {
        let ranges = self.catch_up().await?;
        let is_safe = |copy: &Stored| {
            let age = Duration::from_millis(clock::now().saturating_sub(clock::epoch_millis(copy.stored_at)));
            ranges.iter().any(|(queue, range)| *queue == copy.queue && range.contains(&copy.offset))
                && age < self.settings.refresh_interval
        };
        let (definitions, deleted) = self.table.read().at_risk(is_safe).into_parts();
        for deleted in Vec::from_iter(deleted).chunks(DELETIONS_PER_RECORD) {
            self.write(&Changes::new([], deleted.iter().cloned().collect())).await?;
        }
        for definitions in definitions.chunks(WEBHOOKS_PER_RECORD) {
            self.write(&Changes::new(definitions.to_vec(), BTreeMap::new())).await?;
        }
        Ok(())
    }

    async fn keep_refreshing(self: Arc<Self>) {
        let interval = (self.settings.refresh_interval / 2).min(LONGEST_CHECK_INTERVAL);
        let mut nodes = self.presence.view();
        loop {
            // A node that has just joined knows only what the brokers still have.
            nodes = timeout(interval, self.presence.view_after(&nodes)).await.unwrap_or(nodes);
            sleep(STAGGER.min(interval).mul_f64(clock::random_fraction())).await;
            if let Err(error) = self.refresh().await {
                self.transport.reporter.error(error.context("cannot refresh the webhooks' definitions"));
            }
        }
    }

    async fn save(&self) -> Result<()> {
        let Some(path) = &self.settings.file else { return Ok(()) };
        let turn = self.file_turn.clone().lock_owned().await;
        let everything = self.table.read().at_risk(|_| false);
        file::write(path, self.keys.seal(&everything), turn).await
    }

    async fn keep_saving(self: Arc<Self>) {
        let mut has_failed = false;
        loop {
            tokio::select! {
                biased;
                () = self.is_file_behind.notified() => {}
                () = self.transport.tasks.halted.cancelled() => return,
                () = sleep(LONGEST_CHECK_INTERVAL), if has_failed => {}
            }
            has_failed = self.save().await.map_err(|error| self.transport.reporter.error(error)).is_err();
        }
    }
}
