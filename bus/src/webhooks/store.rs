//! Keeps a node's table in step with the topic of definitions, and the topic ahead of its retention.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use liftmq::admin::QueueRange;
use liftmq::{Pulled, Queue, StartFrom};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::http::Http;
use super::seal::Keys;
use super::table::{Changes, Hook, Stored, Table};
use super::{WebhookSettings, file};
use crate::builder::{TIMEOUTS, within};
use crate::error::{Error, ErrorKind, Result};
use crate::node::Node;
use crate::{names, reader};

/// These keep a record far below a broker's 4 MiB.
const WEBHOOKS_PER_RECORD: usize = 100;
const DELETIONS_PER_RECORD: usize = 2000;
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Nodes wait a random part of this before a check, so that mostly one stores what is at risk.
const STAGGER: Duration = Duration::from_secs(1);

pub(super) struct Topics {
    pub definitions: String,
    pub retries: String,
    pub dead_letters: String,
}

/// When it began, and what it found.
type CatchUp = (Instant, Result<Arc<[QueueRange]>>);

pub(crate) struct Store {
    pub(super) settings: WebhookSettings,
    pub(super) topics: Topics,
    pub(super) http: Http,
    keys: Keys,
    table: Mutex<Table>,
    /// The offset that comes next in each queue.
    progress: watch::Sender<HashMap<Queue, u64>>,
    /// Held during one, which so serves all who asked before it began.
    last_catch_up: tokio::sync::Mutex<Option<CatchUp>>,
    has_opened_any: AtomicBool,
    /// Why the first record that could not be opened could not.
    first_unopened: OnceLock<Error>,
    is_file_behind: Notify,
    file_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    pub(super) async fn new(bus: &str, settings: WebhookSettings) -> Result<Self> {
        within("timeout", settings.timeout, TIMEOUTS)?;
        within("refresh_interval", settings.refresh_interval, TIMEOUTS)?;
        within("max_attempts", settings.max_attempts, 1..=u32::MAX)?;
        within("concurrency", settings.concurrency, 1..=256)?;
        let (keys, mut table) = (Keys::new(bus, &settings.keys)?, Table::new(settings.concurrency));
        if let Some(path) = &settings.file
            && let Some(record) = file::read(path).await?
        {
            let what = path.display().to_string();
            table.merge(keys.open(&what, &record)?.changes, None);
        }
        let [definitions, retries, dead_letters] =
            ["webhooks", "webhook-retries", "webhook-dead-letters"].map(|kind| names::join([bus, kind]));
        Ok(Self {
            topics: Topics { definitions, retries, dead_letters },
            http: Http::new(&settings)?,
            table: Mutex::new(table),
            progress: watch::Sender::default(),
            last_catch_up: tokio::sync::Mutex::default(),
            has_opened_any: AtomicBool::new(false),
            first_unopened: OnceLock::new(),
            is_file_behind: Notify::new(),
            file_turn: Arc::default(),
            keys,
            settings,
        })
    }

    pub(super) async fn start(self: &Arc<Self>, node: &Arc<Node>) -> Result<()> {
        let (topic, reading) = (&self.topics.definitions, self.clone());
        reader::start(node, topic, "*", StartFrom::First, move |_, record| reading.read(record)).await?;
        self.catch_up(node).await?;
        if !self.has_opened_any.load(Ordering::Relaxed) {
            // Such a node would take its share of the events, and deliver them to nobody.
            if let Some(error) = self.first_unopened.get() {
                return Err(error.clone());
            }
            // Leaves the next node something to try its key on.
            self.write(node, &Changes::default()).await?;
        }
        self.refresh(node).await?;
        self.save().await?;
        node.spawn(self.clone().keep_refreshing(node.clone()));
        node.spawn_to_end(self.clone().keep_saving(node.clone()));
        Ok(())
    }

    pub(super) fn hook(&self, id: &str) -> Option<Arc<Hook>> {
        self.table.lock().hook(id)
    }

    pub(super) fn was_deleted(&self, id: &str) -> bool {
        self.table.lock().was_deleted(id)
    }

    pub(super) fn hooks(&self) -> Vec<Arc<Hook>> {
        self.table.lock().hooks().cloned().collect()
    }

    pub(super) fn hooks_for(&self, path: &[&str]) -> Vec<Arc<Hook>> {
        self.table.lock().hooks().filter(|hook| hook.pattern.capture(path).is_some()).cloned().collect()
    }

    fn read(&self, record: Pulled) {
        let (queue, offset) = (record.queue().clone(), record.offset());
        let what = format!("offset {offset} of {queue}");
        match self.keys.open(&what, record.body()) {
            Ok(opened) => {
                self.has_opened_any.store(true, Ordering::Relaxed);
                // One under a key that is on its way out needs storing again.
                let copy = Stored { queue: queue.clone(), offset, stored_at: record.stored_at() };
                if self.table.lock().merge(opened.changes, opened.is_under_first_key.then_some(&copy)) {
                    self.is_file_behind.notify_one();
                }
            }
            Err(error) => {
                // After a change of key, many records are under one that this node lacks.
                if self.first_unopened.set(error.clone()).is_ok() || error.kind() == ErrorKind::Decode {
                    tracing::warn!(target: "liftmq_bus", "{error}");
                }
            }
        }
        self.progress.send_modify(|progress| _ = progress.insert(queue, offset + 1));
        record.ack();
    }

    /// Returns once this node has read all that the brokers had when it was called.
    pub(super) async fn catch_up(&self, node: &Node) -> Result<Arc<[QueueRange]>> {
        let asked = Instant::now();
        let mut last = self.last_catch_up.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return result.clone();
        }
        let began = Instant::now();
        let caught_up = async {
            // Every broker has every record, so one that does not answer is not missed.
            let ranges =
                node.topics.admin.queue_ranges(&self.topics.definitions).await.map_err(Error::client)?.value;
            let ends = ranges
                .iter()
                .filter(|range| range.messages() > 0)
                .map(|range| (range.queue.clone(), range.end));
            self.read_up_to(node, ends.collect()).await.map(|()| ranges.into())
        };
        last.insert((began, caught_up.await)).1.clone()
    }

    async fn read_up_to(&self, node: &Node, ends: Vec<(Queue, u64)>) -> Result<()> {
        let is_there =
            |progress: &HashMap<_, _>| ends.iter().all(|(queue, end)| progress.get(queue) >= Some(end));
        let limit = node.settings.send_timeout;
        if timeout(limit, self.progress.subscribe().wait_for(is_there)).await.is_ok() {
            return Ok(());
        }
        let text = format!("cannot read topic {} to its end within {limit:?}", self.topics.definitions);
        Err(Error::new(ErrorKind::Transport, text))
    }

    pub(super) async fn change(&self, node: &Node, changes: &Changes) -> Result<()> {
        self.write(node, changes).await?;
        self.save().await.map_err(|error| error.context("the brokers have the change"))
    }

    /// Stores a record on every broker that will take it, and waits until it can be read.
    async fn write(&self, node: &Node, changes: &Changes) -> Result<()> {
        let (topic, record) = (&self.topics.definitions, self.keys.seal(changes));
        let mut queues = node.bulk.queues(topic).await.map_err(Error::client)?;
        queues.dedup_by(|queue, earlier| queue.broker() == earlier.broker());
        if queues.iter().any(Queue::is_healthy) {
            queues.retain(Queue::is_healthy);
        }
        let send = |queue| node.bulk.send(liftmq::Message::new(topic, record.clone()).queue(queue));
        let (mut ends, mut failure) =
            (Vec::new(), Error::new(ErrorKind::Transport, format!("topic {topic} is not writable")));
        for result in join_all(queues.into_iter().map(send)).await {
            match result {
                Ok(receipt) => ends.push((receipt.queue().clone(), receipt.offset() + 1)),
                Err(error) => failure = Error::client(error),
            }
        }
        if ends.is_empty() { Err(failure) } else { self.read_up_to(node, ends).await }
    }

    /// Stores again whatever the brokers have lost, or may soon.
    async fn refresh(&self, node: &Node) -> Result<()> {
        let ranges = self.catch_up(node).await?;
        let is_safe = |copy: &Stored| {
            let holds = |range: &QueueRange| {
                range.queue == copy.queue && (range.first..range.end).contains(&copy.offset)
            };
            ranges.iter().any(holds)
                && copy.stored_at.elapsed().unwrap_or_default() < self.settings.refresh_interval
        };
        let Changes { webhooks, deleted } = self.table.lock().at_risk(is_safe);
        for deleted in Vec::from_iter(deleted).chunks(DELETIONS_PER_RECORD) {
            let deleted: BTreeMap<_, _> = deleted.iter().cloned().collect();
            self.write(node, &Changes { deleted, ..Changes::default() }).await?;
        }
        for webhooks in webhooks.chunks(WEBHOOKS_PER_RECORD) {
            self.write(node, &Changes { webhooks: webhooks.to_vec(), ..Changes::default() }).await?;
        }
        Ok(())
    }

    async fn keep_refreshing(self: Arc<Self>, node: Arc<Node>) {
        let interval = (self.settings.refresh_interval / 2).min(LONGEST_CHECK_INTERVAL);
        let mut nodes = node.presence.changes();
        loop {
            // A node that has just joined knows only what the brokers still have.
            let _ = timeout(interval, nodes.changed()).await;
            sleep(STAGGER.min(interval).mul_f64(rand::random())).await;
            if let Err(error) = self.refresh(&node).await {
                tracing::warn!(target: "liftmq_bus", "cannot refresh the webhooks' definitions: {error}");
            }
        }
    }

    async fn save(&self) -> Result<()> {
        let Some(path) = &self.settings.file else { return Ok(()) };
        let turn = self.file_turn.clone().lock_owned().await;
        let everything = self.table.lock().at_risk(|_| false);
        file::write(path, self.keys.seal(&everything), turn).await
    }

    async fn keep_saving(self: Arc<Self>, node: Arc<Node>) {
        let mut has_failed = false;
        loop {
            tokio::select! {
                biased;
                () = self.is_file_behind.notified() => {}
                () = node.halted.cancelled() => return,
                () = sleep(LONGEST_CHECK_INTERVAL), if has_failed => {}
            }
            has_failed = self
                .save()
                .await
                .inspect_err(|error| tracing::warn!(target: "liftmq_bus", "{error}"))
                .is_err();
        }
    }
}
