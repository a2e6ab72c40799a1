//! Connecting, reconnecting and closing, as callers and listeners see them.

use std::sync::atomic::Ordering;

use liftmq_remoting::transport::*;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_lost_connection_fails_its_calls_at_once_and_is_dialled_afresh() {
    let (mut rig, connection, mut peer) = Rig::connected().await;
    assert_eq!(rig.pool.connection(ADDRESS).id(), connection.id());
    let call = connection.exchange(request(1, "lost"), after(3600));
    let half_a_reply = encode(&echo(&peer.read().await));
    peer.0.write_all(&half_a_reply[..10]).await.unwrap();
    drop(peer);
    assert!(matches!(call.await, Err(CallError::Closed { reason: CloseReason::Peer, sent: true })));
    let afterwards = connection.exchange(request(1, ""), after(3600)).await;
    assert!(matches!(afterwards, Err(CallError::Closed { sent: false, .. })));
    assert!(rig.pool.existing(ADDRESS).is_none());

    let (connection, mut peer) = rig.connect().await;
    let call = connection.exchange(request(1, "again"), after(3));
    peer.echo_one().await;
    assert_eq!(call.await.unwrap().body, "again");
    let opened = "opened broker:10911";
    assert_eq!(*rig.recorder.events.lock(), [opened, "the connection was closed by the peer", opened]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_dial_fails_its_calls_as_unsent() {
    let mut rig = Rig::new();
    rig.pipes.refuses.store(true, Ordering::Relaxed);
    let result = rig.pool.connection(ADDRESS).exchange(request(1, ""), after(3600)).await;
    assert!(matches!(result, Err(CallError::Closed { reason: CloseReason::Connect(_), sent: false })));
    assert_eq!(*rig.recorder.events.lock(), ["cannot connect: connection refused"]);

    rig.pipes.refuses.store(false, Ordering::Relaxed);
    assert!(rig.connect().await.0.is_usable());
}

#[tokio::test(start_paused = true)]
async fn a_hanging_dial_holds_neither_deadlines_nor_the_pool() {
    let rig = Rig::new();
    rig.pipes.hangs.store(true, Ordering::Relaxed);
    let connection = rig.pool.connection(ADDRESS);
    let patient = connection.exchange(request(1, ""), after(3600));
    assert!(matches!(
        connection.exchange(request(1, ""), after(1)).await,
        Err(CallError::Timeout { sent: false })
    ));
    assert_eq!(patient.await.unwrap_err().to_string(), "cannot connect: no answer in 3s");

    rig.pool.connection(ADDRESS);
    rig.pool.close();
    settle().await;
    assert!(rig.endpoint.tasks.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_retiring_connection_finishes_its_calls_beside_its_successor() {
    let (mut rig, old, mut old_peer) = Rig::connected().await;
    let call = old.exchange(request(1, "last"), after(3));
    old.retire();
    let (new, _new_peer) = rig.connect().await;
    old_peer.echo_one().await;
    assert_eq!(call.await.unwrap().body, "last");
    settle().await;
    assert!(new.is_usable() && rig.endpoint.tasks.len() == 1);
}

#[tokio::test(start_paused = true)]
async fn closing_the_pool_ends_even_a_retiring_connection_that_cannot_write() {
    let (mut rig, old, _deaf_peer) = Rig::connected().await;
    old.exchange(bulk(1, 1 << 20), after(1)).await.unwrap_err();
    old.retire();
    let (new, _peer) = rig.connect().await;
    let call = new.exchange(request(1, ""), after(3600));

    rig.pool.close();
    assert!(matches!(call.await, Err(CallError::Closed { reason: CloseReason::Local, .. })));
    assert!(!rig.pool.connection(ADDRESS).is_usable());
    settle().await;
    assert!(rig.endpoint.tasks.is_empty());
}

#[test]
fn calls_fail_at_once_when_the_connections_runtime_has_ended() {
    let runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let first = runtime();
    let (_rig, connection, _peer) = first.block_on(Rig::connected());
    let waiting = connection.exchange(request(1, ""), after(3600));
    drop(first);
    for call in [waiting, connection.exchange(request(1, ""), after(3600))] {
        assert!(matches!(
            runtime().block_on(call),
            Err(CallError::Closed { reason: CloseReason::Local, .. })
        ));
    }
}

#[tokio::test]
async fn a_dead_address_does_not_hide_a_hosts_others() {
    let live = TcpListener::bind("127.0.0.1:0").await.unwrap();
    // Bound, so that the port is ours, and not listening.
    let dead = TcpSocket::new_v4().unwrap();
    dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (live_address, dead_address) = (live.local_addr().unwrap(), dead.local_addr().unwrap());

    let stream = connect_to_any(vec![dead_address, live_address]).await.unwrap();
    assert_eq!(stream.peer_addr().unwrap(), live_address);
    assert!(connect_to_any(vec![dead_address]).await.is_err());
    assert!(connect_to_any(Vec::new()).await.unwrap_err().to_string().contains("no address"));
}
