//! A node that runs VMs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use liftmq_bus::{
    Address, BoxError, Bus, BusBuilder, Context, Error, Failure, Responder, Service, SubscriptionSettings,
    Trace,
};
use tokio::runtime::{Builder, Runtime};

use crate::messages::*;

type Vms = Arc<Mutex<BTreeSet<String>>>;

/// It has a runtime of its own in place of a process, so that dropping it is a crash: its tasks and
/// connections end, and it tells nobody.
pub struct Host {
    pub bus: Bus,
    runtime: Option<Runtime>,
}

impl Host {
    pub async fn start(builder: BusBuilder) -> Result<Self, BoxError> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        match runtime.spawn(serve(builder)).await? {
            Ok(bus) => Ok(Self { bus, runtime: Some(runtime) }),
            Err(error) => {
                runtime.shutdown_background();
                Err(error.into())
            }
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn serve(builder: BusBuilder) -> Result<Bus, Error> {
    let (bus, vms) = (builder.start().await?, Vms::default());
    let listed = vms.clone();
    let service = Service::new("vm")
        .on_deferred(move |request, responder| start_vm(vms.clone(), request, responder))
        .on(move |_: ListVms, _| std::future::ready(Ok(listed.lock().unwrap().iter().cloned().collect())))
        .on(|_: TrimCaches, context| async move { Ok(context.bus().fire("/host/trimmed", &()).await?) })
        .on(|_: ScrubDisks, context| async move {
            context.bus().fire("/host/scrubbing", &()).await?;
            tokio::time::sleep(Duration::from_secs(3600)).await;
            Ok(())
        });
    bus.register(service).await?;
    bus.consume_with(SubscriptionSettings::new().retry_delay(Duration::from_secs(1)), back_up)
        .await?
        .detach();
    let set_log_level = |SetLogLevel(level), context: Context| async move {
        if let Err(error) = context.bus().fire("/host/log-level", &level).await {
            eprintln!("{error}");
        }
    };
    bus.on_broadcast(set_log_level)?.detach();
    Ok(bus)
}

/// Any host takes the request, and passes it to the one that owns the VM.
async fn start_vm(vms: Vms, StartVm { vm }: StartVm, responder: Responder<StartVm>) {
    let bus = responder.context().bus().clone();
    if bus.owner("vm", &vm).as_deref() != Some(bus.origin().node()) {
        return responder.forward(Address::owner("vm", vm));
    }
    if !vms.lock().unwrap().insert(vm.clone()) {
        return responder.fail(Failure::new("already_running", format!("{vm} is already running")));
    }
    // The handler returns now, and the reply follows when the VM has booted.
    let boot = async move {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let (path, started) = (format!("/vm/{vm}/state"), VmStarted { vm });
        match tokio::try_join!(bus.fire(&path, "running"), bus.publish(&started)) {
            Ok(_) => responder.reply(bus.origin().node().to_owned()),
            Err(error) => responder.fail(error),
        }
    };
    tokio::spawn(Trace::current().unwrap_or_default().scope(boot));
}

async fn back_up(BackUp { vm }: BackUp, context: Context) -> Result<(), Failure> {
    if context.attempt() == 1 {
        return Err("the backup store is busy".into());
    }
    Ok(context.bus().fire(&format!("/vm/{vm}/backed-up"), &context.attempt()).await?)
}
