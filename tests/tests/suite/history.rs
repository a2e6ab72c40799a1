//! Fault schedules on the mock, and proof that the checker would notice a broken promise.

use std::time::Duration;

use liftmq_nameserver_mock::{Fault as RequestFault, RequestKind};
use liftmq_remoting::protocol::code;
use liftmq_tests::history::schedule::{Fault, Round};
use liftmq_tests::history::*;
use liftmq_tests::*;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;

behaviour!([mock] within 240: seeded_faults_break_no_promise, damage_to_a_history_is_found, a_lying_broker_is_found);
behaviour!([mock] within 240: a_client_that_blocks_its_runtime_is_not_excused);

behaviour!([mock] within 240: faults_over_grpc_break_no_promise);

async fn faults_over_grpc_break_no_promise(setup: Setup) {
    trial(0).over_grpc(0, Duration::from_millis(900)).run(setup).await.assert_sound();
}

fn trial(seed: u64) -> Trial {
    Trial::on_mock(Program::Liftmq(env!("CARGO_BIN_EXE_reliability").into()), seed)
}

async fn seeded_faults_break_no_promise(setup: Setup) {
    let run = async |seeds: std::ops::Range<u64>| {
        for seed in seeds {
            println!("seed {seed}");
            Box::pin(trial(seed).run(setup.another())).await.assert_sound();
        }
    };
    tokio::join!(run(0..3), run(3..6), run(6..9), run(9..12));
}

async fn damage_to_a_history_is_found(setup: Setup) {
    let mut calm = Trial { rounds: Vec::new(), least_sends: 200, ..trial(0) };
    calm.workload.send_timeout_ms = PATIENCE.as_millis() as u64;
    let sound = calm.run(setup).await;
    sound.assert_sound();

    for seed in 0..20 {
        let dice = &mut StdRng::seed_from_u64(seed);
        let mut any = |kind| *sound.sends.iter().filter(|sent| sent.kind == kind).choose(dice).unwrap();
        let (plain, rolled_back) = (any(Kind::Plain), any(Kind::RolledBack).number);
        let (number, never_sent) = (plain.number, sound.issued.unwrap() + seed);
        let ordered = Kind::Ordered { key: seed as u32 % 4 };
        let mut of_key: Vec<_> =
            sound.sends.iter().filter(|sent| sent.kind == ordered).map(|sent| sent.number).collect();
        of_key.sort_unstable();
        let &[earlier, later] = of_key.windows(2).choose(dice).unwrap() else { unreachable!() };

        let after = |damage: &dyn Fn(&mut History)| {
            let mut history = sound.clone();
            damage(&mut history);
            history
        };
        let finds = |expected: &[Violation], damage: &dyn Fn(&mut History)| {
            assert_eq!(after(damage).violations(), expected, "seed {seed}");
        };
        let deliver = |history: &mut History, number| {
            history.deliveries.push(Delivery { number, ..sound.deliveries[0] })
        };
        let amend = |history: &mut History, number, change: &dyn Fn(&mut Sent)| {
            history.sends.iter_mut().filter(|sent| sent.number == number).for_each(change);
        };
        let unhandle =
            |history: &mut History| history.deliveries.retain(|got| got.number != number || !got.is_handled);
        let overtake = |history: &mut History| {
            history.deliveries.iter_mut().filter(|got| got.number == later).for_each(|got| got.at = 0);
        };

        finds(&[Violation::Lost(number)], &unhandle);
        finds(&[Violation::Lost(number)], &|history| {
            unhandle(history);
            amend(history, number, &|sent| sent.outcome = Outcome::Unknown);
        });
        finds(&[Violation::Vanished(number)], &|history| {
            history.on_brokers.as_mut().unwrap().retain(|n| *n != number)
        });
        finds(&[Violation::Phantom(never_sent)], &|history| deliver(history, never_sent));
        finds(&[Violation::Phantom(number)], &|history| {
            amend(history, number, &|sent| sent.outcome = Outcome::NotStored)
        });
        finds(&[Violation::RolledBack(rolled_back)], &|history| deliver(history, rolled_back));
        finds(&[Violation::Reordered { earlier, later }], &overtake);
        finds(&[Violation::Reordered { earlier, later }], &|history| {
            overtake(history);
            history.is_rerouted = true;
        });
        finds(&[], &|history| {
            overtake(history);
            amend(history, later, &|sent| sent.outcome = Outcome::Unknown);
        });
        finds(&[Violation::NeverEnded(number)], &|history| {
            history.sends.retain(|sent| sent.number != number)
        });
        finds(&[Violation::EndedTwice(number)], &|history| history.sends.push(plain));
        finds(&[Violation::Late { number, took: Duration::from_secs(600) }], &|history| {
            amend(history, number, &|sent| sent.ended = sent.began + 600_000_000);
        });
        finds(&[], &|history| {
            amend(history, number, &|sent| sent.ended = sent.began + 600_000_000);
            history.longest_stall = Duration::from_secs(300);
        });
        finds(&[Violation::Stalled(ordered)], &|history| {
            of_key.iter().for_each(|number| amend(history, *number, &|sent| sent.outcome = Outcome::Unknown));
        });

        let delayed = after(&|history| {
            history.outages.push(Outage { faults: String::new(), began: 0, healed: plain.began });
            history.deliveries.retain(|got| got.number != number);
            let late = Delivery { number, queue: 0, is_handled: true, at: plain.began + 600_000_000 };
            history.deliveries.extend([late; 3]);
        });
        assert_eq!(delayed.figures().recoveries, [Duration::from_secs(600)]);
        assert_eq!(delayed.figures().duplicates, after(&unhandle).figures().duplicates + 2);
    }
}

async fn a_lying_broker_is_found(setup: Setup) {
    let receipt = [("msgId", "7F00000100002A9F0000000000001F40"), ("queueId", "0"), ("queueOffset", "0")];
    let lies = [
        (BROKER_A, RequestFault::answer(code::SUCCESS, &receipt, "")),
        (BROKER_B, RequestFault::reply_code(code::MESSAGE_ILLEGAL)),
    ];
    let faults = lies.map(|(broker, lie)| Fault::Requests(broker, lie.on(RequestKind::Send))).into();
    let rounds = vec![Round { faults, hold: Duration::from_secs(2), rest: Duration::ZERO }];
    // What a broker only claims to have stored never comes, so the drain has to give up.
    let found = Trial { rounds, patience: Duration::from_secs(2), ..trial(0) }.run(setup).await.violations();
    assert!(found.iter().any(|violation| matches!(violation, Violation::Vanished(_))), "{found:?}");
    assert!(found.iter().any(|violation| matches!(violation, Violation::Phantom(_))), "{found:?}");
}

async fn a_client_that_blocks_its_runtime_is_not_excused(setup: Setup) {
    let (number, blocked) = (2, Duration::from_secs(5));
    let mut calm = Trial { rounds: Vec::new(), ..trial(0) };
    (calm.workload.rate, calm.workload.blocks_after) = (40, Some((number, blocked)));
    let mut history = calm.run(setup).await;
    assert!(history.longest_stall < blocked.mul_f64(0.9), "it passed for {:?}", history.longest_stall);

    // This machine may really have stalled meanwhile.
    history.longest_stall = Duration::ZERO;
    let found = history.violations();
    let is_it = |found: &Violation| matches!(*found, Violation::Late { number: late, .. } if late == number);
    assert!(found.iter().any(is_it), "{found:?}");
}
