//! Beginning a transaction, and the handle with which the application ends it.

use std::fmt;

use tokio::time::Instant;

use super::DefaultProducer;
use crate::model::{Error, ErrorKind, Kind, Message, Outcome, Receipt, Result, SendError, Verdict};
use crate::producer::transaction::{Deciding, Half};

/// A message that the broker holds back until [`commit`](Self::commit).
///
/// It borrows nothing. While it exists, this process answers the broker's checks with "not yet";
/// once it is dropped undecided, the [checker](crate::ProducerBuilder::transaction_checker) decides.
#[must_use = "commit it or roll it back, or the checker has to decide"]
pub struct Transaction {
    /// Keeps the producer running.
    producer: DefaultProducer,
    receipt: Receipt,
    half: Half,
    deciding: Deciding,
}

impl DefaultProducer {
    /// Stores `message` where no consumer sees it, and returns once the broker has confirmed that.
    ///
    /// Needs a [`transaction_checker`](crate::ProducerBuilder::transaction_checker), which also
    /// settles any half message that a failed or dropped call leaves behind.
    ///
    /// ```
    /// # use liftmq::{DefaultProducer, Message, Verdict};
    /// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
    /// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
    /// # let name_server = cluster.name_server();
    /// # let builder = DefaultProducer::builder("checkout").name_server(&name_server);
    /// # let producer = builder.transaction_checker(|_| async { Ok(Verdict::NotYet) }).build()?;
    /// # producer.start().await?;
    /// let transaction = producer.begin(Message::new("orders", "paid").key("o-17")).await?;
    /// # assert!(cluster.messages("orders").is_empty());
    /// // Commit the database's own transaction here.
    /// transaction.commit().await?;
    /// # Ok(()) }
    /// ```
    pub async fn begin(&self, mut message: Message) -> Result<Transaction, SendError> {
        let refusal = if self.0.config.checker.is_none() {
            Some(Error::invalid("a transaction needs a checker; set `transaction_checker` on the builder"))
        } else if message.kind() != Kind::Plain {
            Some(Error::new(
                ErrorKind::InvalidMessage,
                "a transaction's message cannot be delayed or be a reply, or have a priority or a lite topic",
            ))
        } else {
            None
        };
        if let Some(error) = refusal {
            return Err(SendError::not_stored(message, error));
        }
        let deciding = Deciding::new(message.id.ensure(Instant::now()).as_str());
        let plain = message.clone();
        message.options_mut().kind = Kind::Half;
        let receipt = match self.send(message).await {
            Ok(receipt) => receipt,
            Err(failed) => return Err(SendError::new(plain, failed.error().clone(), failed.outcome())),
        };
        match Half::of(&receipt, &plain, &self.0.config.group) {
            Ok(half) => Ok(Transaction { producer: self.clone(), receipt, half, deciding }),
            Err(error) => Err(SendError::new(plain, error, Outcome::Unconfirmed)),
        }
    }
}

impl Transaction {
    /// The message's id, which the checker and consumers also see.
    pub fn id(&self) -> &str {
        self.receipt.id()
    }

    /// Has the message delivered.
    ///
    /// The request is sent once, as each commit delivers a copy. If it fails, or the future is
    /// dropped, the checker decides.
    pub async fn commit(self) -> Result<(), Error> {
        self.end(Verdict::Commit, "commit").await
    }

    /// Discards the message. If this fails, or the future is dropped, the checker decides.
    pub async fn rollback(self) -> Result<(), Error> {
        self.end(Verdict::Rollback, "roll back").await
    }

    async fn end(self, verdict: Verdict, verb: &str) -> Result<()> {
        let ended = match self.producer.0.lifecycle.running(verb) {
            Ok(producer) => self.half.end(&producer.instance, &self.deciding, verdict).await,
            Err(error) => Err(error),
        };
        ended.map_err(|error| {
            let id = self.receipt.id();
            error.context(format_args!("could not {verb} transaction {id}, so the checker will decide"))
        })
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.id()).field("queue", self.receipt.queue()).finish()
    }
}
