//! What applications need of `Admin` beyond what the command does with it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use liftmq::admin::*;
use liftmq::{BoxError, Call, Hook, Message, Queue};
use liftmq_remoting::protocol::command::{Command, GetBrokerConfig, ListAccounts, PutAccount};
use liftmq_tests::*;

behaviour!([mock] the_calls_can_run_on_another_task, a_hook_sees_no_new_secret);

async fn started(builder: AdminBuilder) -> Admin {
    let admin = builder.request_timeout(PATIENCE).build().unwrap();
    admin.start().await.unwrap();
    admin
}

/// Spawning needs futures that are `Send`, which the command's own never have to be.
async fn the_calls_can_run_on_another_task(cluster: Cluster) {
    let (admin, topic) =
        (started(Admin::builder().name_server(cluster.name_server())).await, cluster.topic(1).await);
    let calls = async move {
        let message = BackedUp::new(Message::new(&topic, "x"), "id", Queue::new(&topic, BROKER_A, 0));
        admin.restorer(&topic, Duration::from_secs(9)).await?.restore(&[message]).await.remove(0)?;
        let copier = admin.copier(&TopicCopy::new(&topic, "copy"), &admin).await?;
        let copied = copier.run(std::future::pending(), |_| {}).await?.copied;
        admin.apply_topology(&admin.plan_topology(&admin.topology().await?, true).await?).await?;
        admin.update_brokers(&BrokerSettings::new().set("fileReservedTime", "1")).await?;
        admin.set_broker_writable(BROKER_A, false).await?;
        admin.set_consume_mode("g", &topic, ConsumeMode::Pull).await?;
        admin.consume_modes("g", None).await?.complete()?;
        admin.producers(None).await?.complete()?;
        admin.replicas().await?.complete()?;
        admin.broker_configs().await?.complete()?;
        assert!(admin.users().await.is_err() && admin.delete_user("nobody").await.is_err());
        assert!(admin.reset_offsets(&Reset::copy("g", "h", None)).await.is_err());
        for letters in admin.dead_letters("g").await?.complete()? {
            admin.replay_dead_letters(&letters, ReplayTo::Group).await?;
        }
        let is_closed = admin.drain_status(BROKER_A).await?.is_closed;
        Ok::<_, liftmq::Error>((copied, is_closed, admin.topics_only_on(BROKER_B).await?.len()))
    };
    assert_eq!(tokio::spawn(calls).await.unwrap().unwrap(), (1, true, 2));
}

#[derive(Default)]
struct Seen(Mutex<Vec<Option<String>>>);

impl Hook for Seen {
    fn before_call(&self, call: &mut Call) -> Result<(), BoxError> {
        if call.code() == PutAccount::CODE {
            self.0.lock().unwrap().push(call.field("secretKey").map(Into::into));
        }
        Ok(())
    }
}

/// ACL 1.0 takes a secret in a header field. The interposer stands in for a broker that has it.
async fn a_hook_sees_no_new_secret(cluster: Cluster) {
    let (net, seen) = (cluster.interpose().await, Arc::new(Seen::default()));
    for (code, body) in
        [(GetBrokerConfig::CODE, "aclEnable=true"), (ListAccounts::CODE, "{}"), (PutAccount::CODE, "")]
    {
        net.on([code]).edit_reply(move |_, reply| (reply.header.code, reply.body) = (0, body.into()));
    }
    let admin = started(Admin::builder().name_server(net.address()).hook(seen.clone())).await;
    let settings = UserSettings::new().secret("new-secret");
    admin.update_user("checkout", &settings).await.unwrap();
    assert_eq!(*seen.0.lock().unwrap(), [None, None]);
    let sent = net.requests([PutAccount::CODE]);
    assert_eq!(sent[0].request.header.fields.get("secretKey"), Some("new-secret"));
    assert!(!format!("{settings:?} {:?}", sent[0].request.header).contains("new-secret"));
}
