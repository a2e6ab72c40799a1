use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Connection, Dial, Endpoint};

/// One connection for each address, opened on demand and again after it has ended.
///
/// Never two: brokers tie group membership to the connection.
pub struct Pool {
    endpoint: Endpoint,
    dial: Arc<dyn Dial>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: FxHashMap<Arc<str>, Connection>,
    /// Replaced, but still finishing their calls or a write.
    retiring: Vec<Connection>,
    closed: bool,
}

impl Pool {
    pub fn new(endpoint: Endpoint, dial: Arc<dyn Dial>) -> Self {
        Self { endpoint, dial, state: Mutex::default() }
    }

    /// The connection to `address`. After [`close`](Self::close), one that fails every call.
    pub fn connection(&self, address: &str) -> Connection {
        let mut state = self.state.lock();
        if let Some(connection) = state.current.get(address).filter(|connection| connection.is_usable()) {
            return connection.clone();
        }
        if state.closed {
            let connection = Connection::new(address.into());
            connection.close();
            return connection;
        }
        // Addresses come and go with their brokers, so this is also where dead entries are cleared.
        let State { current, retiring, .. } = &mut *state;
        retiring.extend(current.extract_if(|_, connection| !connection.is_usable()).map(|(_, old)| old));
        retiring.retain(|connection| connection.0.state.lock().closed.is_none());
        let connection = self.endpoint.connect(self.dial.clone(), address.into());
        current.insert(connection.address().clone(), connection.clone());
        connection
    }

    /// The connection to `address`, if there is one already.
    pub fn existing(&self, address: &str) -> Option<Connection> {
        self.state.lock().current.get(address).filter(|connection| connection.is_usable()).cloned()
    }

    /// Closes every connection, and opens no more.
    pub fn close(&self) {
        let state = std::mem::replace(&mut *self.state.lock(), State { closed: true, ..State::default() });
        state.current.values().chain(&state.retiring).for_each(Connection::close);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.state.lock().current.keys()).finish()
    }
}
