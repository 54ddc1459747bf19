//! Connections that the tasks of one thread share, each for one exchange at a time.

use std::cell::RefCell;
use std::collections::HashMap;

use super::{Cause, ClientError, ClientSettings, Connection};
use crate::config::Address;

/// How many connections to one address are kept while nobody uses them.
const IDLE_MAX: usize = 16;

pub struct Links {
    settings: ClientSettings,
    /// If given, a broker of another cluster is refused.
    cluster_id: Option<String>,
    idle: RefCell<HashMap<Address, Vec<Connection>>>,
}

impl Links {
    pub fn new(settings: ClientSettings, cluster_id: Option<String>) -> Self {
        Self { settings, cluster_id, idle: RefCell::default() }
    }

    /// Runs `exchange`, which must be harmless to repeat, on a connection to `address`.
    pub async fn with<T>(
        &self,
        address: &Address,
        exchange: impl AsyncFn(&mut Connection) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        loop {
            let kept = self.idle.borrow_mut().get_mut(address).and_then(Vec::pop);
            let was_idle = kept.is_some();
            let mut connection = match kept {
                Some(connection) => connection,
                None => self.open(address).await?,
            };
            match exchange(&mut connection).await {
                // Peers close idle connections, and restart.
                Err(ClientError { cause: Cause::Closed | Cause::Rejected, .. }) if was_idle => {}
                Err(error) => return Err(error),
                Ok(result) => {
                    let mut idle = self.idle.borrow_mut();
                    let idle = idle.entry(address.clone()).or_default();
                    idle.extend((idle.len() < IDLE_MAX).then_some(connection));
                    return Ok(result);
                }
            }
        }
    }

    pub async fn open(&self, address: &Address) -> Result<Connection, ClientError> {
        let connection = Connection::open(address, &self.settings).await?;
        match &self.cluster_id {
            Some(cluster_id) => connection.checked(cluster_id).await,
            None => Ok(connection),
        }
    }
}
