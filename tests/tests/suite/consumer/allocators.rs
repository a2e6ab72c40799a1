//! Our allocators, against Apache's classes.

use liftmq::Allocator;
use liftmq::allocator::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::*;

behaviour!([apache] within 300: each_allocator_gives_javas_answer);

fn strategies(points: u16) -> Vec<(Box<dyn Allocator>, Value)> {
    vec![
        (Box::new(Average), json!({ "strategy": "average" })),
        (Box::new(Circle), json!({ "strategy": "circle" })),
        (Box::new(ConsistentHash::default()), json!({ "strategy": "consistent_hash" })),
        (
            Box::new(ConsistentHash::new(points)),
            json!({ "strategy": "consistent_hash", "virtual_nodes": points }),
        ),
        (
            Box::new(MachineRoom::new(["eu", "us"])),
            json!({ "strategy": "machine_room", "rooms": ["eu", "us"] }),
        ),
        (Box::new(NearbyRoom::new(Average)), json!({ "strategy": "nearby" })),
        (Box::new(NearbyRoom::new(Circle)), json!({ "strategy": "nearby", "inner": "circle" })),
        (
            Box::new(NearbyRoom::new(ConsistentHash::default())),
            json!({ "strategy": "nearby", "inner": "consistent_hash" }),
        ),
    ]
}

async fn each_allocator_gives_javas_answer(cluster: Cluster) {
    let mut random = StdRng::seed_from_u64(4);
    let describe = |queue: &Queue| json!({ "broker": queue.broker(), "queue": queue.id() });
    let (mut cases, mut ours) = (Vec::new(), Vec::new());
    for round in 0..75 {
        let topic = format!("t{round}");
        let mut queues = vec![Queue::new(&topic, "eu@first", 0)];
        for broker in ["eu@a", "eu@b", "us@a", "asia@a", "plain", "eu@a@b", "us@b@", "欧洲@a"] {
            let count = random.random_range(0..24u32).saturating_sub(10);
            queues.extend((0..count).map(|id| Queue::new(&topic, broker, id)));
        }
        queues.sort();
        // From so few that some ids are listed twice.
        let mut members: Vec<_> = (0..random.random_range(1..12))
            .map(|_| {
                let room = ["eu", "us", "mars", "10.0.0.1"][random.random_range(0..4)];
                format!("{room}@{}", random.random_range(0..12))
            })
            .collect();
        members.sort();
        let me = &members[random.random_range(0..members.len())];
        for (allocator, mut case) in strategies(random.random_range(1..40)) {
            case["topic"] = json!(topic);
            case["queues"] = queues.iter().map(describe).collect();
            (case["client_ids"], case["client_id"]) = (json!(members), json!(me));
            cases.push(case);
            ours.push(allocator.allocate(me, &members, &queues).iter().map(describe).collect::<Vec<_>>());
        }
    }
    let javas: Vec<Vec<Value>> = cluster.java().call("allocate", json!({ "cases": cases })).await;
    assert_eq!(javas.len(), 600);
    for ((case, mut ours), mut java) in cases.iter().zip(ours).zip(javas) {
        ours.sort_by_key(Value::to_string);
        java.sort_by_key(Value::to_string);
        assert_eq!(ours, java, "{case}");
    }
}
