//! Connections to one node, on a thread of their own, since they need a runtime and cannot be moved.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use kmirror_io::{Backend, Pool, spawn_shard};
use tokio::sync::{mpsc, oneshot};

use super::CallError;
use crate::client::{Cause, ClientError, ClientSettings, Connection, Credentials};
use crate::config::{Address, ClientSecurity};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A promotion lasts as long as its caller allows.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const QUEUED_MAX: usize = 64;
const IDLE_MAX: usize = 4;

type Job = Box<dyn FnOnce(Rc<Connections>) + Send>;

/// A handle to the thread, which ends with the last one.
#[derive(Clone, Debug)]
pub(super) struct Remote(mpsc::Sender<Job>);

struct Connections {
    address: Address,
    settings: ClientSettings,
    idle: RefCell<Vec<Connection>>,
}

impl Connections {
    /// A connection that fails, or whose work is dropped, is not used again.
    async fn lend<T>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        // A node says nothing unasked, so input is its hanging up.
        self.idle.borrow_mut().retain_mut(|connection| !connection.stream().has_input());
        let idle = self.idle.borrow_mut().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => Connection::open(&self.address, &self.settings).await?,
        };
        let result = work(&mut connection).await?;
        let mut idle = self.idle.borrow_mut();
        idle.truncate(IDLE_MAX - 1);
        idle.push(connection);
        Ok(result)
    }
}

impl Remote {
    pub(super) async fn connect(
        address: &Address,
        security: &ClientSecurity,
    ) -> Result<Self, CallError> {
        let failed = |error| ClientError { address: address.clone(), cause: Cause::Network(error) };
        let settings = ClientSettings {
            credentials: Credentials::new(security, None, Pool::new().map_err(failed)?),
            client_id: "kmirror-admin".into(),
            connect_timeout: CONNECT_TIMEOUT,
            request_timeout: REQUEST_TIMEOUT,
        };
        let ((sender, mut jobs), address) = (mpsc::channel::<Job>(QUEUED_MAX), address.clone());
        let serve = async move || {
            let connections = Rc::new(Connections { address, settings, idle: RefCell::default() });
            while let Some(job) = jobs.recv().await {
                job(Rc::clone(&connections));
            }
        };
        spawn_shard("kmirror-client".into(), None, Backend::Epoll, serve).map_err(failed)?;
        let remote = Self(sender);
        remote.with_connection(async |_| Ok(())).await.map(|()| remote)
    }

    /// Does `work` on a connection that nothing else uses meanwhile. Dropping the future hangs up.
    pub(super) async fn with_connection<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T, ClientError> + Send + 'static,
    ) -> Result<T, CallError> {
        let (mut reply, answer) = oneshot::channel();
        let start = move |connections: Rc<Connections>| {
            tokio::task::spawn_local(async move {
                tokio::select! {
                    result = connections.lend(work) => drop(reply.send(result)),
                    () = reply.closed() => {}
                }
            });
        };
        // A job that cannot be sent is dropped, and its reply with it.
        let _ = self.0.send(Box::new(start)).await;
        Ok(answer.await.map_err(|_| CallError::Stopped)??)
    }
}
