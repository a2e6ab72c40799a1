//! Transactions: a half message that consumers see only once it is committed.

mod check;
mod undecided;

use std::sync::Arc;

pub(crate) use check::Checks;
use liftmq_remoting::protocol::command::EndTransaction;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::sys_flag;
pub(crate) use undecided::Deciding;

use crate::instance::Instance;
use crate::model::{Error, ErrorKind, Message, Receipt, Result, Verdict};
use crate::observe::{Subject, TraceRecord};

/// Where a half message is stored. Each check stores it again, somewhere else.
#[derive(Clone)]
pub(crate) struct Half {
    address: Arc<str>,
    /// The request that ends it, with all but the decision filled in.
    end: EndTransaction,
    subject: Subject,
    /// The address is a gRPC proxy's, which alone knows the offsets.
    is_behind_proxy: bool,
}

impl Half {
    pub async fn end(self, instance: &Instance, deciding: &Deciding, verdict: Verdict) -> Result<()> {
        let decision = match verdict {
            Verdict::Commit => sys_flag::TRANSACTION_COMMIT,
            Verdict::Rollback => sys_flag::TRANSACTION_ROLLBACK,
            Verdict::NotYet => return Ok(()),
        };
        // Ending an earlier copy would leave the latest to be checked, and delivered a second time.
        let Half { address, end, subject, .. } = deciding.latest_copy(self);
        let end = EndTransaction { decision, ..end };
        instance.wire.end_transaction(&address, &end).await?;
        if let Some(tracer) = instance.tracer() {
            tracer.add(TraceRecord::ended(&end, &subject, &address, &instance.settings.namespace));
        }
        Ok(())
    }

    pub fn of(receipt: &Receipt, message: &Message, group: &str) -> Result<Self> {
        let end = EndTransaction {
            group: group.to_owned(),
            topic: receipt.queue().wire_topic().to_string(),
            message_id: receipt.id().to_owned(),
            transaction_id: receipt.reply_field("transactionId").unwrap_or_default().to_owned(),
            ..EndTransaction::default()
        };
        let subject = Subject::new(message.properties.as_bytes());
        if let Some(proxy) =
            receipt.reply_field(Receipt::PROXY).filter(|_| receipt.queue().broker().is_empty())
        {
            return Ok(Self { address: proxy.into(), end, subject, is_behind_proxy: true });
        }
        let broker = receipt.queue().host();
        let stored: OffsetId = receipt.offset_id().unwrap_or_default().parse().map_err(|error| {
            Error::new(ErrorKind::Corrupt, format!("broker {} did not say where it is: {error}", broker.name))
        })?;
        let end = EndTransaction {
            queue_offset: receipt.offset() as i64,
            commit_log_offset: stored.commit_log_offset,
            broker_name: broker.name.to_string(),
            ..end
        };
        Ok(Self { address: broker.require_master()?, end, subject, is_behind_proxy: false })
    }
}
