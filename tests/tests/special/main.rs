//! Tests that start a cluster of their own, to configure it or to kill its servers.

mod acl;
mod addresses;
mod consumer;
mod elections;
mod five;
mod grpc;
mod harness;
mod history;
mod producer;
mod proxy;
mod tls;
mod unusual;
mod wire_grpc;
