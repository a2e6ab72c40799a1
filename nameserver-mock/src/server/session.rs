//! Takes one connection's requests past faults and signature checks to the service.

use std::sync::Arc;

use liftmq_remoting::protocol::Frame;
use liftmq_remoting::transport::{CloseReason, Connection, Handler};

use super::call::Link;
use super::{Call, Peer, Server, Service};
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
            Service::Broker(broker, role) => {
                let has_acl = !self.conditions.shared.settings.users.is_empty();
                let admitted =
                    has_acl.then(|| broker.inspect().admit(*role, &frame, call.peer.address().ip()));
                match admitted {
                    Some(Err(refusal)) => call.refuse(refusal),
                    _ => broker.serve(*role, call, frame),
                }
            }
            #[cfg(feature = "grpc")]
            Service::Proxy(_) => unreachable!("a proxy's connections have no session"),
        }
    }
}
