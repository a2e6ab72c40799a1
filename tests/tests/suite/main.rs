//! Tests that need only a plain cluster. On Apache they share one, and run side by side.

mod harness;
mod interop;
mod producer;
