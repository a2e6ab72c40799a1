//! Runs a test of handlers on a push consumer, on a POP consumer, and on a push consumer over gRPC.

use liftmq::{Error, Health, Lag, Message, PopConsumer};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Push,
    Pop,
    Grpc,
}

pub enum Handling {
    Push(PushConsumer),
    Pop(PopConsumer),
}

/// Declares tests from `async fn name(cluster: Cluster, kind: Kind)`.
macro_rules! on_every_kind {
    ($($name:ident),+ $(,)?) => {$(
        on_push_and_pop!(@module $name {
            async fn grpc(cluster: Cluster) {
                $name(cluster, Kind::Grpc).await;
            }

            behaviour!([mock, apache5] grpc);
        });
    )+};
}

/// The same, for a test that needs remoting.
macro_rules! on_push_and_pop {
    ($($name:ident),+ $(,)?) => {$(
        on_push_and_pop!(@module $name {});
    )+};
    (@module $name:ident { $($more:tt)* }) => {
        mod $name {
            use super::*;

            async fn push(cluster: Cluster) {
                $name(cluster, Kind::Push).await;
            }

            async fn pop(cluster: Cluster) {
                $name(cluster, Kind::Pop).await;
            }

            behaviour!(push);
            behaviour!([mock, apache5] pop);
            $($more)*
        }
    };
}

/// Starts a member of the stage's group, with no subscription or handler but those that `set_up` gives it.
macro_rules! start {
    ($stage:expr, $kind:expr, |$builder:ident| $set_up:expr) => {{
        let (address, listener) = ($stage.net.address(), $stage.events.listener());
        match $kind {
            Kind::Push => {
                let $builder = patient_push(&$stage.group, &address).on_event(listener);
                Handling::Push($set_up.started().await)
            }
            Kind::Pop => {
                let $builder = patient_pop(&$stage.group, &address).on_event(listener);
                Handling::Pop($set_up.started().await)
            }
            Kind::Grpc => {
                // There, order is a setting of the group.
                let is_fifo = stringify!($set_up).contains("orderly");
                let limit = if is_fifo { i32::MAX - 1 } else { 16 };
                let amend = |config: &mut GroupConfig| {
                    (config.consume_message_orderly, config.retry_max_times) = (Some(is_fifo), Some(limit));
                };
                $stage.cluster.put_group_with(&$stage.group, amend).await;
                let $builder = grpc_push(&$stage.group, &$stage.cluster.grpc_address()).on_event(listener);
                Handling::Push($set_up.started().await)
            }
        }
    }};
}

impl Handling {
    pub fn health(&self) -> Health {
        match self {
            Self::Push(consumer) => consumer.health(),
            Self::Pop(consumer) => consumer.health(),
        }
    }

    pub async fn total_lag(&self) -> Lag {
        let lag = match self {
            Self::Push(consumer) => consumer.total_lag().await,
            Self::Pop(consumer) => consumer.total_lag().await,
        };
        lag.unwrap()
    }

    pub async fn shutdown(&self) -> Result<(), Error> {
        match self {
            Self::Push(consumer) => consumer.shutdown().await,
            Self::Pop(consumer) => consumer.shutdown().await,
        }
    }
}

/// Stores these bodies in order. Each one's letters are its order key, and its tag.
pub async fn send_keyed(stage: &Stage, bodies: impl IntoIterator<Item = impl AsRef<str>>) {
    let producer = started(stage.cluster.producer()).await;
    let before = stage.cluster.stored(&stage.topic).await.len();
    let message =
        |body: &str| Message::new(&stage.topic, body.to_owned()).order_key(key_of(body)).tag(key_of(body));
    let sent = send_all(&producer, bodies.into_iter().map(|body| message(body.as_ref()))).await.len();
    stage.cluster.await_stored(&stage.topic, before + sent).await;
}

pub fn key_of(body: &str) -> &str {
    body.trim_end_matches(|letter: char| letter.is_ascii_digit())
}

/// The bodies that have this key, in order.
pub fn of_key(seen: &Seen, key: &str) -> Vec<String> {
    seen.texts().into_iter().filter(|body| key_of(body) == key).collect()
}

/// The bodies of each call of a batch handler.
#[derive(Clone, Default)]
pub struct Batches(Arc<Mutex<Vec<Vec<String>>>>);

impl Batches {
    pub fn then<F>(
        &self,
        each: F,
    ) -> impl Fn(Vec<Received>) -> std::future::Ready<Vec<Result<(), Reject>>> + Send + Sync + use<F>
    where
        F: Fn(Received) -> std::future::Ready<Result<(), Reject>> + Send + Sync,
    {
        let batches = self.clone();
        move |batch| {
            batches.0.lock().push(batch.iter().map(text).collect());
            std::future::ready(batch.into_iter().map(|message| each(message).into_inner()).collect())
        }
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.0.lock().iter().map(Vec::len).collect()
    }
}
