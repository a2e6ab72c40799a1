//! One request to a server, as hooks see it.

use liftmq_remoting::protocol::Fields;
use liftmq_remoting::protocol::signing::NEW_SECRET;
use tokio::time::Instant;

use crate::model::{Call, Hooks, Result};

/// A call that hooks have let through, until its result is known.
pub(crate) struct CallWatch {
    call: Call,
    started: Instant,
}

impl CallWatch {
    pub fn address(&self) -> &str {
        &self.call.address
    }
}

impl Hooks {
    pub fn after_call(&self, CallWatch { call, started }: &CallWatch, response: Result<i32>) {
        let took = started.elapsed();
        self.after(|hook| hook.after_call(call, response.as_ref().copied(), took));
    }

    #[inline]
    pub fn before_call(
        &self,
        address: &str,
        code: i32,
        fields: &mut Fields,
    ) -> Result<Option<Box<CallWatch>>> {
        if self.is_empty() {
            return Ok(None);
        }
        // Hooks see no credentials, and an admin's request may carry a new account's.
        let secret = fields.get(NEW_SECRET).unwrap_or_default().to_owned();
        fields.set(NEW_SECRET, "");
        let mut call = Call { address: address.to_owned(), code, fields: std::mem::take(fields) };
        if let Err(veto) = self.before(|hook| hook.before_call(&mut call)) {
            let veto = veto.context(format_args!("request {code} to {}", address.escape_debug()));
            self.after(|hook| hook.after_call(&call, Err(&veto), std::time::Duration::ZERO));
            return Err(veto);
        }
        fields.clone_from(&call.fields);
        fields.push(NEW_SECRET, &secret);
        Ok(Some(Box::new(CallWatch { call, started: Instant::now() })))
    }
}
