//! From a stored job or publication to its handler, and from the handler's result to a verdict.

use std::sync::Arc;
use std::time::Duration;

use liftmq::{Received, Reject};

use super::Jobs;
use crate::model::{Envelope, Error, ErrorKind, Failure, Message, Model, Result, clock, run_handler};
use crate::transport::keyed;

/// A delayed job that is no earlier than this is waited for, as two clocks differ by about as much.
const LONGEST_WAIT_IN_PLACE: Duration = Duration::from_secs(1);

/// Takes a message, its envelope and the number of the attempt.
pub(crate) trait Handler<M>: Fn(M, Arc<Envelope>, u32) -> Self::Call + Send + Sync + 'static {
    type Call: Future<Output = Result<(), Failure>> + Send + 'static;
}

impl<M, F, Call> Handler<M> for F
where
    F: Fn(M, Arc<Envelope>, u32) -> Call + Send + Sync + 'static,
    Call: Future<Output = Result<(), Failure>> + Send + 'static,
{
    type Call = Call;
}

pub(super) struct Worker<H> {
    pub jobs: Arc<Jobs>,
    pub model: Model,
    pub handler: H,
}

impl<H> Worker<H> {
    pub async fn work<M: Message>(self: Arc<Self>, message: Received) -> Result<(), Reject>
    where
        H: Handler<M>,
    {
        let because =
            |reject: Reject, error: Error| reject.because(format!("{} {}: {error}", M::NAME, message.id()));
        let hopeless = |error| because(Reject::dead_letter(), error);
        let (transport, mut envelope) =
            (&self.jobs.transport, Envelope::parse(message.body()).map_err(hopeless)?);
        if (envelope.model(), envelope.message_type()) != (self.model, M::NAME) {
            return Err(hopeless(Error::new(
                ErrorKind::Decode,
                format!("{envelope:?} is on the wrong topic"),
            )));
        }
        match envelope.not_before.map_or(Duration::ZERO, clock::until) {
            Duration::ZERO => {}
            early if early <= LONGEST_WAIT_IN_PLACE => tokio::time::sleep(early).await,
            // The broker's delay levels are shorter than the stock ones.
            early => {
                let again = keyed(&self.jobs.topic_of(self.model, M::NAME), &envelope);
                let again = message.order_key().into_iter().fold(again, liftmq::Message::order_key);
                return Box::pin(self.jobs.store(again, early))
                    .await
                    .map_err(|error| because(Reject::retry(), error));
            }
        }
        let body: M = transport.admit(&mut envelope).and_then(|()| envelope.body()).map_err(hopeless)?;

        let (envelope, attempt) = (Arc::new(envelope), message.reconsume_times().saturating_add(1));
        let result = run_handler(&envelope, || (self.handler)(body, envelope.clone(), attempt)).await;
        transport.stats.handled(M::NAME, matches!(result, Ok(Ok(()))));
        match result {
            Ok(Ok(())) => Ok(()),
            Ok(Err(failure)) if failure.is_permanent => Err(hopeless(Error::remote(failure))),
            Ok(Err(failure)) => Err(because(Reject::retry(), Error::remote(failure))),
            Err(panic) => Err(because(Reject::retry(), panic)),
        }
    }
}
