//! Which of a queue's fetched messages are unfinished.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::{Item, Page, Received};

/// Where a message stands among those fetched for its queue: its page's number, and its index there.
pub(super) type FetchPosition = (u64, u32);

#[inline]
pub(super) fn position(message: &Received) -> FetchPosition {
    (message.page.number, message.index)
}

struct PendingPage {
    page: Arc<Page>,
    /// How many messages the queue had fetched before it.
    fetched_before: usize,
    done: Vec<bool>,
    unfinished: usize,
    weight: usize,
}

impl PendingPage {
    fn first_unfinished(&self) -> usize {
        self.done.iter().position(|done| !done).expect("a finished page is removed")
    }
}

/// The pages with unfinished messages, in the order fetched.
#[derive(Default)]
pub(crate) struct PendingPages {
    pages: VecDeque<PendingPage>,
    fetched: usize,
}

impl PendingPages {
    /// Each page, with the index of its first unfinished message.
    pub fn iter(&self) -> impl Iterator<Item = (&Page, usize)> {
        self.pages.iter().map(|pending| (&*pending.page, pending.first_unfinished()))
    }

    pub fn unfinished(&self) -> usize {
        self.pages.iter().map(|pending| pending.unfinished).sum()
    }

    /// What a message of the newest page weighs, on average.
    pub(super) fn message_weight(&self) -> usize {
        self.pages.back().map_or(0, |last| last.weight / last.done.len().max(1))
    }

    /// The message at the commit point.
    pub fn first_unfinished(&self) -> Option<Received> {
        let pending = self.pages.front()?;
        Some(Received {
            page: pending.page.clone(),
            index: pending.first_unfinished() as u32,
            failures: 0,
            call: None,
        })
    }

    /// How many messages have been fetched from the commit point on, finished or not.
    pub(super) fn span(&self) -> usize {
        self.pages.front().map_or(0, |first| self.fetched - first.fetched_before - first.first_unfinished())
    }

    /// The one message of a leased page.
    pub(super) fn leased(&self, number: u64) -> Option<&Item> {
        let at = self.pages.binary_search_by_key(&number, |pending| pending.page.number).ok()?;
        self.pages[at].page.items.first()
    }

    pub(super) fn has_unfinished_up_to(&self, position: FetchPosition) -> bool {
        self.iter().next().is_some_and(|(page, index)| (page.number, index as u32) <= position)
    }

    pub(super) fn push(&mut self, page: Arc<Page>, weight: usize) {
        let unfinished = page.items.len();
        let (done, fetched_before) = (vec![false; unfinished], self.fetched);
        self.pages.push_back(PendingPage { page, fetched_before, done, unfinished, weight });
        self.fetched += unfinished;
    }

    /// Returns the weights of the pages.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = usize> {
        self.pages.drain(..).map(|pending| pending.weight)
    }

    /// None for a message from before a restart.
    #[inline]
    fn find(&self, message: &Received) -> Option<usize> {
        let is_its =
            |at: &usize| self.pages.get(*at).is_some_and(|pending| Arc::ptr_eq(&pending.page, &message.page));
        Some(0).filter(is_its).or_else(|| {
            Some(self.pages.partition_point(|pending| pending.page.number < message.page.number))
                .filter(is_its)
        })
    }

    pub(super) fn contains(&self, message: &Received) -> bool {
        self.find(message).is_some()
    }

    /// Marks `count` messages from `first` on. If that finishes their page, returns its weight.
    #[inline]
    pub(super) fn finish(&mut self, first: &Received, count: usize) -> Option<usize> {
        let at = self.find(first)?;
        let pending = &mut self.pages[at];
        for done in &mut pending.done[first.index as usize..][..count] {
            pending.unfinished -= usize::from(!std::mem::replace(done, true));
        }
        if pending.unfinished > 0 { None } else { self.pages.remove(at).map(|pending| pending.weight) }
    }
}
