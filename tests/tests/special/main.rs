//! Tests that start a cluster of their own, to configure it or to kill its servers.

mod harness;
mod producer;
