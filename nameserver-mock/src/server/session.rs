//! Takes one connection's requests past faults and signature checks to the service.

use std::sync::Arc;

use liftmq_remoting::protocol::{Frame, code, signing};
use liftmq_remoting::transport::{CloseReason, Connection, Handler};

use super::call::Link;
use super::{Call, Peer, Refusal, Server, Service};
use crate::fault::Effect;

pub(super) struct Session {
    pub server: Arc<Server>,
    pub link: Arc<Link>,
}

impl Handler for Session {
    fn request(&self, connection: &Connection, frame: Frame) {
        // A closed connection's task still hands over what it has read.
        if !connection.is_usable() {
            return;
        }
        let peer = Peer { connection: connection.clone(), link: self.link.clone() };
        let effect = peer.observe(&frame);
        let mut call = Call::new(peer, &frame.header);
        match effect {
            None => self.server.handle(call, frame),
            Some(Effect::Lose) => {}
            Some(Effect::Disconnect) => connection.close(),
            Some(Effect::Answer(response)) => call.respond(response),
            Some(Effect::Reply(fault)) => {
                call.fault = Some(fault);
                self.server.handle(call, frame);
            }
            Some(Effect::Delay(delay)) => {
                let (server, life) = (self.server.clone(), self.server.life());
                call.peer.clone().after(delay, move || {
                    if life.is_some() && server.life() == life {
                        server.handle(call, frame);
                    }
                });
            }
        }
    }

    fn closed(&self, connection: &Connection, _: &CloseReason) {
        self.server.forget(connection);
    }
}

impl Server {
    fn handle(&self, call: Call, frame: Frame) {
        match &self.service {
            Service::NameServer(routes) => routes.serve(call, frame),
            Service::Broker(broker, role) => match self.authenticate(&frame) {
                Ok(()) => broker.serve(*role, call, frame),
                Err(refusal) => call.refuse(refusal),
            },
            #[cfg(feature = "grpc")]
            Service::Proxy(_) => unreachable!("a proxy's connections have no session"),
        }
    }

    fn authenticate(&self, Frame { header, body }: &Frame) -> Result<(), Refusal> {
        let users = &self.conditions.shared.settings.users;
        if users.is_empty() {
            return Ok(());
        }
        let deny = |remark: &str| Refusal::new(code::NO_PERMISSION, remark);
        let user = header.fields.get(signing::ACCESS_KEY).ok_or_else(|| deny("username cannot be null."))?;
        let secret = users.get(user).ok_or_else(|| deny(&format!("User:{user} is not found.")))?;
        let expected = signing::signature(&header.fields, std::slice::from_ref(body), &secret.0);
        if header.fields.get(signing::SIGNATURE) != Some(&expected) {
            return Err(deny("check signature failed."));
        }
        Ok(())
    }
}
