//! Taking back a timed message before it is due.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use liftmq_remoting::protocol::command::RecallMessage;

use super::DefaultProducer;
use crate::model::{Error, ErrorKind, Receipt, Refusal};

/// Well above the longest topic, broker name, time and id together.
const MAX_HANDLE_LEN: usize = 1024;

impl Receipt {
    /// For a timed message on a broker from 5.3.2, what [`recall`](DefaultProducer::recall) takes.
    /// It can be stored, and used by another process or by Java.
    pub fn recall_handle(&self) -> Option<&str> {
        self.reply_field("recallHandle")
    }
}

impl DefaultProducer {
    /// Cancels a timed message by its [`recall_handle`](Receipt::recall_handle). It fails once the
    /// message is due, and on a broker without `recallMessageEnable`. It may be repeated.
    pub async fn recall(&self, handle: &str) -> Result<(), Error> {
        let instance = &self.0.lifecycle.running("recall")?.instance;
        let (topic, broker_name) = topic_and_broker(handle).ok_or_else(|| {
            Error::invalid("that is not a recall handle; take one from the receipt of a timed message")
        })?;
        let route = instance.routes.get(&topic).await?;
        let Some(broker) = route.brokers.iter().find(|broker| broker.name == broker_name) else {
            instance.routes.refresh_soon(&topic);
            let text =
                format!("broker {broker_name:?}, which has the message, is not in the route of {topic:?}");
            return Err(Error::new(ErrorKind::NoRoute, text));
        };
        let group = self.0.config.group.clone();
        let request = RecallMessage { group, topic, handle: handle.to_owned(), broker_name };
        instance.wire.recall(broker, &request).await.map_err(|error| match error.refusal() {
            Some(Refusal::Forbidden | Refusal::Unsupported) => error
                .recast(ErrorKind::Unsupported, "recall needs 5.3.2 or later and `recallMessageEnable=true`"),
            Some(Refusal::TooLate) => error.context("cannot recall the message, which may be due already"),
            _ => error.context(format_args!("cannot recall a message of topic {:?}", request.topic)),
        })
    }
}

fn topic_and_broker(handle: &str) -> Option<(String, String)> {
    let handle = Some(handle).filter(|handle| handle.len() <= MAX_HANDLE_LEN)?;
    let text = String::from_utf8(URL_SAFE.decode(handle).ok()?).ok()?;
    let ["v1", topic, broker, _due, _id] = text.split(' ').collect::<Vec<_>>()[..] else { return None };
    liftmq_remoting::protocol::names::illegal_character(topic)
        .is_none()
        .then(|| (topic.into(), broker.into()))
}
