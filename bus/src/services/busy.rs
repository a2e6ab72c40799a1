//! The services that have lately told this node that they are busy.
//!
//! Callers that try again at once would otherwise keep the brokers, and the reader that the busy service
//! shares with others, at work on requests that are all turned away. So only a few are let through.

use std::time::Duration;

use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};

use crate::model::{Error, Origin, Result, clock};

/// The time between the calls that find out whether a service has room again.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A probe that is taken may not be answered for long, so a lack of refusals has to clear the mark too.
const FORGET_AFTER: Duration = Duration::from_secs(1);

struct Mark {
    run: SmolStr,
    service: SmolStr,
    refusal: Error,
    refused_at: Instant,
    probed_at: Instant,
}

impl Mark {
    fn is_of(&self, node: &Origin, service: &str) -> bool {
        self.run == node.run && self.service == service
    }

    fn is_fresh(&self) -> bool {
        self.refused_at.elapsed() < FORGET_AFTER
    }
}

#[derive(Default)]
pub(super) struct BusyServices(Mutex<Vec<Mark>>);

impl BusyServices {
    pub fn has(&self, node: &Origin, service: &str) -> bool {
        self.0.lock().iter().any(|mark| mark.is_of(node, service) && mark.is_fresh())
    }

    /// Takes a service's refusal, or with `None` any other answer.
    pub fn note(&self, node: &Origin, service: &str, refusal: Option<&Error>) {
        let mut marks = self.0.lock();
        marks.retain(|mark| !mark.is_of(node, service) && mark.is_fresh());
        marks.extend(refusal.map(|refusal| Mark {
            run: node.run.clone(),
            service: service.into(),
            refusal: refusal.clone(),
            refused_at: Instant::now(),
            probed_at: Instant::now(),
        }));
    }

    /// Lets a call go, perhaps after a short wait, or gives it the service's last refusal.
    pub async fn pass(&self, node: &Origin, service: &str) -> Result<()> {
        if self.try_pass(node, service).is_ok() {
            return Ok(());
        }
        // Callers that were refused together should not all come back together.
        sleep(PROBE_INTERVAL.mul_f64(1.0 + clock::random_fraction())).await;
        self.try_pass(node, service)
    }

    fn try_pass(&self, node: &Origin, service: &str) -> Result<()> {
        match self.0.lock().iter_mut().find(|mark| mark.is_of(node, service) && mark.is_fresh()) {
            Some(mark) if mark.probed_at.elapsed() < PROBE_INTERVAL => return Err(mark.refusal.clone()),
            Some(mark) => mark.probed_at = Instant::now(),
            None => {}
        }
        Ok(())
    }
}
