//! Compresses large bodies on threads of their own, so that one sender can use every core and holds up
//! no task. A message takes its place in the outbox at once, and its batch leaves when the body is ready.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::simulation;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::model::Compressed;

/// Up to this size a body takes well under a millisecond, and a lone one is not worth a hand-over.
pub(super) const QUICK_SIZE: usize = 32 * 1024;
/// Beyond this many bytes, senders compress for themselves, which slows them before deadlines pass in
/// the queue. The default `max_pending_bytes` never gets there.
const LONGEST_BACKLOG: usize = 32 * 1024 * 1024;

/// Only its blocking pool is used. The application's own may be full of calls that wait for a send.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .max_blocking_threads(std::thread::available_parallelism().map_or(1, NonZero::get))
        .thread_name("liftmq-compress")
        .thread_keep_alive(Duration::from_millis(100))
        .build()
        .expect("a runtime with no drivers needs nothing from the system")
});

pub(crate) struct Compressor {
    backlog: Arc<AtomicUsize>,
    /// Wakes the dispatcher.
    news: Arc<Notify>,
}

/// A body that will not shrink goes as it is.
fn shrunk(codec: Codec, body: &[u8]) -> Option<Bytes> {
    let compressed = codec.compress(body).ok().filter(|compressed| compressed.len() < body.len())?;
    Some(compressed.into_boxed_slice().into())
}

impl Compressor {
    pub fn new(news: Arc<Notify>) -> Self {
        Self { backlog: Arc::default(), news }
    }

    pub fn now(&self, codec: Codec, body: &[u8]) -> Option<Arc<Compressed>> {
        shrunk(codec, body).map(|compressed| Arc::new(Some(compressed).into()))
    }

    pub fn soon(&self, codec: Codec, body: &Bytes) -> Option<Arc<Compressed>> {
        // A paused clock would run past the deadline while another thread works.
        if simulation::is_running() || self.backlog.load(Ordering::Relaxed) > LONGEST_BACKLOG {
            return self.now(codec, body);
        }
        let compressed = Arc::<Compressed>::default();
        let (wanted, body) = (Arc::downgrade(&compressed), body.clone());
        let (backlog, news) = (self.backlog.clone(), self.news.clone());
        backlog.fetch_add(body.len(), Ordering::Relaxed);
        THREADS.spawn_blocking(move || {
            if let Some(compressed) = wanted.upgrade() {
                compressed.get_or_init(|| shrunk(codec, &body));
                news.notify_one();
            }
            backlog.fetch_sub(body.len(), Ordering::Relaxed);
        });
        Some(compressed)
    }
}
