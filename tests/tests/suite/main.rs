//! Tests that need only a plain cluster. On Apache they share one, and run side by side.

mod admin_reads;
mod consumer;
mod grpc;
mod harness;
mod history;
mod interop;
mod layers;
mod mock_peers;
mod mock_proxy;
mod outages;
mod producer;
mod production;
mod simulated_time;
mod simulation;
mod topic_types;
mod unusual;
mod wire;
mod wire_admin;
mod wire_group;
mod wire_grpc;
mod wire_lite;
mod wire_pop;
mod wire_pull;
mod wire_send;
mod wire_special;
