//! Counts and watches a popped message from its handing over to its end.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Popped;
use super::poller::Poller;
use crate::observe::{ConsumeCounts, ConsumeWatch};
use crate::{Received, Reject};

pub(super) struct Delivery {
    counts: Arc<Mutex<ConsumeCounts>>,
    watch: Option<Box<ConsumeWatch>>,
    handled: bool,
}

impl Delivery {
    pub fn amended(&self) -> Option<&Received> {
        self.watch.as_ref().map(|watch| &watch.message)
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if self.handled {
            self.counts.lock().handled(1)
        } else {
            self.counts.lock().failed()
        }
        if let Some(watch) = &mut self.watch {
            watch.handled = self.handled;
        }
    }
}

impl Popped {
    pub(super) fn end_delivery(&mut self, handled: bool) {
        if let Some(mut delivery) = self.delivery.take() {
            delivery.handled = handled;
        }
    }
}

impl Poller {
    /// None if a hook vetoes the message, which then comes again. A handler's call is watched by its caller.
    pub(super) fn hand_over(&self, mut message: Popped) -> Option<Popped> {
        let observer = &self.group.observer;
        let is_watched = observer.wants_messages() && self.group.options().handler.is_none();
        let mut watch = is_watched.then(|| Box::new(observer.begin(&message)));
        let veto = watch.as_mut().and_then(|watch| watch.veto.take());
        message.delivery = Some(Delivery { counts: self.counts.clone(), watch, handled: false });
        let Some(veto) = veto else { return Some(message) };
        let reporter = self.group.reporter.clone();
        self.group.instance.spawn(async move {
            message.reject(Reject::vetoed(veto)).await.unwrap_or_else(|error| reporter.error(error));
        });
        None
    }
}
