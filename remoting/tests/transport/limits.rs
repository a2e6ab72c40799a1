//! A peer that is slow, deaf or hostile.

use bytes::Bytes;
use liftmq_remoting::protocol::{Frame, MAX_FRAME_SIZE};
use liftmq_remoting::transport::*;
use tokio::io::AsyncWriteExt;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn deadlines_hold_while_the_peer_reads_nothing() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let deadline = after(3);
    let stuck = connection.exchange(bulk(1, 1 << 20), deadline);
    let behind = connection.exchange(bulk(2, 10), deadline);
    assert!(matches!(stuck.await, Err(CallError::Timeout { sent: true })));
    assert!(matches!(behind.await, Err(CallError::Timeout { sent: false })));
    assert!(deadline.elapsed().as_millis() <= 1);
    assert_eq!(peer.drain().await, [1], "what was reported as unsent never leaves");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_has_expired_already_never_leaves() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let result = connection.exchange(request(1, ""), after(0)).await;
    assert!(matches!(result, Err(CallError::Timeout { sent: false })));
    assert!(peer.drain().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn replies_are_read_while_writing_is_blocked() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let first = connection.exchange(request(1, "first"), after(3));
    let received = peer.read().await;
    let _stuck = connection.exchange(bulk(2, 1 << 20), after(3));
    settle().await;
    peer.write(&echo(&received)).await;
    assert_eq!(first.await.unwrap().body, "first");
}

#[tokio::test(start_paused = true)]
async fn control_frames_overtake_queued_sends() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let _sends = [1, 2, 3].map(|code| connection.exchange(bulk(code, 1 << 20), after(3)));
    settle().await;
    let _heartbeat = connection.exchange(request(34, ""), after(3));
    assert_eq!(peer.drain().await, [1, 34, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn sends_are_bounded_by_bytes_and_by_count_and_leave_room_for_control() {
    for (len, most) in [(1 << 20, 32), (0, 32_768)] {
        let (_rig, connection, mut peer) = Rig::connected().await;
        let send = Request { body: vec![Bytes::from(vec![0; len])], ..bulk(1, 0) };
        let submit = |request| connection.submit(request, after(3), Box::new(drop)).is_some();
        let admitted = (0..=most).take_while(|_| submit(send.clone())).count();
        assert!((most - 1..=most).contains(&admitted), "{admitted} of {len} bytes");

        let refused = connection.exchange(send.clone(), after(3)).await.unwrap_err();
        assert!(matches!(refused, CallError::QueueFull) && !refused.may_have_run());
        assert!(submit(request(34, "")));
        assert_eq!(peer.read().await.header.code, 34);

        tokio::time::sleep_until(after(4)).await;
        assert!(submit(send), "expired requests give their room back");
    }
}

#[tokio::test(start_paused = true)]
async fn an_oversized_request_fails_alone() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    assert!(matches!(connection.exchange(bulk(1, MAX_FRAME_SIZE), after(3)).await, Err(CallError::TooLarge)));
    let next = connection.exchange(request(2, ""), after(3));
    peer.echo_one().await;
    next.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn foreign_bytes_close_the_connection() {
    for bytes in [&b"HTTP/1.1 400 Bad Request\r\n"[..], b"\0\0\0\0", b"\0\0\0\x06\0\0\0\x02{]"] {
        let (_rig, connection, mut peer) = Rig::connected().await;
        let call = connection.exchange(request(1, ""), after(3));
        peer.read().await;
        peer.0.write_all(bytes).await.unwrap();
        assert!(matches!(
            call.await,
            Err(CallError::Closed { reason: CloseReason::Protocol(_), sent: true })
        ));
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_is_given_up_after_the_silence_limit() {
    let (rig, connection, _peer) = Rig::connected().await;
    for _ in 0..=rig.endpoint.silence_limit.as_secs() {
        assert!(connection.is_usable());
        connection.exchange(request(1, ""), after(1)).await.unwrap_err();
    }
    assert!(!connection.is_usable());
    assert_eq!(rig.recorder.events.lock()[1], "the peer stopped answering");
}

#[tokio::test(start_paused = true)]
async fn neither_idling_nor_time_outs_between_replies_are_silence() {
    let (rig, connection, mut peer) = Rig::connected().await;
    let limit = rig.endpoint.silence_limit.as_secs();
    tokio::time::sleep_until(after(10 * limit)).await;
    for _ in 0..3 * limit {
        connection.exchange(request(1, ""), after(1)).await.unwrap_err();
        peer.read().await;
        peer.write(&echo(&Frame::new(1))).await;
    }
    assert!(connection.is_usable());
}
