//! Requests and their replies.

use std::sync::Arc;

use bytes::Bytes;
use liftmq_remoting::protocol::command::GetMaxOffset;
use liftmq_remoting::protocol::{Encoding, Frame, code};
use liftmq_remoting::transport::*;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn replies_find_their_calls_in_any_order_and_encoding() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let calls: Vec<_> = (0..100).map(|n| connection.exchange(request(1, n.to_string()), after(3))).collect();
    let mut requests = Vec::new();
    while let Some(request) = peer.try_read().await {
        requests.push(request);
    }
    for (n, request) in requests.iter().rev().enumerate() {
        let mut response = echo(request);
        response.header.encoding = [Encoding::Json, Encoding::Binary][n % 2];
        peer.write(&response).await;
    }
    for (n, call) in calls.into_iter().enumerate() {
        assert_eq!(call.await.unwrap().body, n.to_string());
    }
    assert_eq!(connection.unanswered_calls(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_oneway_request_completes_when_written_and_ignores_a_reply() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let mut oneway = request(1, "once");
    oneway.header.mark_oneway();
    connection.exchange(oneway, after(3)).await.unwrap();
    connection.oneway(Frame::new(2), after(3));

    for code in [1, 2] {
        let frame = peer.read().await;
        assert_eq!((frame.header.code, frame.header.is_oneway()), (code, true));
        peer.write(&echo(&frame)).await;
    }
    settle().await;
    assert!(connection.is_usable() && connection.unanswered_calls() == 0);
}

#[tokio::test(start_paused = true)]
async fn typed_calls_report_refusals_and_unreadable_replies() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let mut call_answered_with = async |mut response: Frame| {
        let answer = async {
            response.header.mark_response(peer.read().await.header.opaque);
            response.header.version = 403;
            peer.write(&response).await;
        };
        let query = GetMaxOffset::default();
        tokio::join!(connection.call(&query, after(3)), answer).0.unwrap_err()
    };

    let refused = call_answered_with(Frame::failure(code::NO_PERMISSION, "no\x1b[2J\nway")).await;
    assert_eq!((refused.to_string().as_str(), refused.may_have_run()), ("no [2J way (code 16)", false));
    let unreadable = call_answered_with(Frame::new(code::SUCCESS)).await;
    assert!(unreadable.to_string().contains("`offset` is missing") && unreadable.may_have_run());
    assert_eq!(connection.peer_version(), Some(403));
}

#[tokio::test(start_paused = true)]
async fn each_call_ends_at_its_own_deadline_and_a_late_reply_is_dropped() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let long = connection.exchange(request(1, "long"), after(30));
    settle().await;
    let deadline = after(3);
    let short = connection.exchange(request(1, "short"), deadline).await;
    assert!(matches!(short, Err(CallError::Timeout { sent: true })));
    assert!(deadline.elapsed().as_millis() <= 1 && tokio::time::Instant::now() >= deadline);

    let (first, second) = (peer.read().await, peer.read().await);
    peer.write(&echo(&second)).await;
    peer.write(&echo(&first)).await;
    assert_eq!(long.await.unwrap().body, "long");
}

#[tokio::test(start_paused = true)]
async fn dropped_futures_tear_no_frame_and_leak_no_waiter() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    let half_written = connection.exchange(bulk(1, 1 << 20), after(3));
    settle().await;
    let unwritten = connection.exchange(bulk(2, 10), after(3));
    let kept = connection.exchange(bulk(3, 10), after(3));
    drop((half_written, unwritten));
    assert_eq!(connection.unanswered_calls(), 1);

    assert_eq!(peer.read().await.body.len(), 1 << 20);
    let next = peer.read().await;
    assert_eq!(next.header.code, 3);
    peer.write(&echo(&next)).await;
    kept.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn replies_are_whole_however_the_bytes_are_split() {
    let (_rig, connection, mut peer) = Rig::connected().await;
    // Around the sizes at which the reader changes buffers.
    let sizes = [0, 1, 32_700, 32_743, 32_768, 65_500, 65_507, 65_536, 200_000, 5];
    let body = |len: usize| Bytes::from_iter((0..len).map(|at| (at % 251) as u8));
    for piece_len in [3, 1000, usize::MAX] {
        let sizes = if piece_len == 3 { &sizes[..3] } else { &sizes[..] };
        let calls: Vec<_> =
            sizes.iter().map(|len| connection.exchange(request(1, body(*len)), after(3))).collect();
        let mut stream = Vec::new();
        for _ in sizes {
            echo(&peer.read().await).encode(&mut stream);
        }
        for piece in stream.chunks(piece_len) {
            peer.0.write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
        for (call, len) in calls.into_iter().zip(sizes) {
            assert!(call.await.unwrap().body == body(*len), "{len} bytes in pieces of {piece_len}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_segmented_bodies_cross_real_sockets_from_many_tasks() {
    struct Echo;
    impl Handler for Echo {
        fn request(&self, connection: &Connection, frame: Frame) {
            connection.respond(frame.header.opaque, echo(&frame));
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::new(Arc::new(Echo));
    let connection = endpoint.connect(Arc::new(TcpDial), listener.local_addr().unwrap().to_string().into());
    endpoint.accept(listener.accept().await.unwrap().0, "client".into());

    let mut callers = JoinSet::new();
    for caller in 0..8 {
        let connection = connection.clone();
        callers.spawn(async move {
            // More segments than one vectored write takes, on both sides of the size that is copied.
            let segment = |n: usize| vec![(caller + n) as u8; [0, 7, 4095, 4096, 40_000][n % 5]].into();
            let body: Vec<Bytes> = (0..300).map(segment).collect();
            let reply = connection.exchange(Request { body: body.clone(), ..bulk(1, 0) }, after(60)).await;
            assert!(reply.unwrap().body == body.concat());
        });
    }
    callers.join_all().await;
}
