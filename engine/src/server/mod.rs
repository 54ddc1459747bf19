//! The node as a Kafka endpoint. Each connection lives on one shard, and each API has its file.

mod acls;
mod alter_configs;
mod api_versions;
mod budget;
mod connection;
mod delete_records;
mod describe_configs;
mod fetch;
mod find_coordinator;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod groups;
mod init_producer_id;
mod joined;
mod limits;
mod list_offsets;
mod listener;
mod login;
mod metadata;
mod offset_for_leader_epoch;
mod produce;
mod request;
mod rights;
mod topics;
mod users;

use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

pub use budget::Budget;
use bytes::Bytes;
pub use groups::Groups;
use kafka_protocol::ResponseError;
use kmirror_io::Pool;
use kmirror_io::mailbox::{Receiver, Reply, Sender};
pub use listener::{Accepted, ListenError, Listener, accept, check, resolve};
use rights::Rights;
use tokio::sync::watch;
pub use users::{UserError, Users};

use crate::acl::{Acls, Claim, Requester};
use crate::config::{Address, Edit, Properties};
use crate::destination::kafka::Guest;
use crate::destination::{Catalog, Topic, TopicSpec};
use crate::log::{Log, LogError};

/// What a client asks of the coordinator.
pub enum Request {
    /// An admin call. The reply is the body of the response.
    Admin {
        key: i16,
        body: Bytes,
        reply: Reply<Bytes>,
    },
    /// The reply has an outcome for each topic, in order.
    Topics(TopicChanges, Reply<Vec<Result<TopicSpec, Denial>>>),
    /// Claims to make (`true`) and to give up.
    Acls(Vec<(Claim, bool)>, Reply<Result<(), LogError>>),
    ProducerId(Reply<Result<i64, LogError>>),
}

pub struct TopicChanges {
    pub topics: Vec<(Arc<str>, TopicChange)>,
    pub validate_only: bool,
}

pub enum TopicChange {
    Create {
        partitions: i32,
        config: Properties,
    },
    /// To this many partitions.
    Grow(i32),
    Configure(Vec<(String, Edit)>),
    Delete,
}

/// An error code for a client, and the reason.
pub type Denial = (ResponseError, String);

/// Why a client cannot change `topic`. Clients fail at once on this code, and Java's shows the reason.
pub fn read_only(topic: &Topic) -> Denial {
    let reason = match &topic.mirror_name {
        Some(mirror) => format!(
            "the topic {} is a read-only mirror (mirror.name={mirror}) until `kmirror failover` or `promote` is done",
            topic.name
        ),
        None => format!("the topic {} is kmirror's own", topic.name),
    };
    (ResponseError::PolicyViolation, reason)
}

/// A failure of the disk, as a client is told.
pub fn storage(error: &LogError) -> Denial {
    (ResponseError::KafkaStorageError, error.to_string())
}

fn stopping() -> Denial {
    (ResponseError::NotController, "the node is stopping".into())
}

/// What a shard needs to serve clients.
#[derive(Clone)]
pub struct Service {
    pub node_id: i32,
    pub acls: watch::Receiver<Arc<Acls>>,
    /// `None` on a node without authentication, which does not enforce its ACLs.
    pub super_users: Option<Vec<String>>,
    pub users: Users,
    pub budget: Arc<Budget>,
    pub coordinator: Sender<Request>,
    pub pool: Pool,
}

/// What is served besides the admin calls.
#[derive(Clone)]
pub enum Offer {
    Standalone(Store),
    Joined(Guest),
}

/// A standalone node's topics and groups.
#[derive(Clone)]
pub struct Store {
    pub catalog: watch::Receiver<Arc<Catalog>>,
    pub groups: Groups,
}

/// An [`Offer`] on one shard.
#[derive(Clone)]
enum Site {
    Standalone(Rc<Store>),
    Joined(Rc<joined::Site>),
}

/// The service as one client meets it.
struct Endpoint {
    service: Rc<Service>,
    catalog: watch::Receiver<Arc<Catalog>>,
    groups: Groups,
    /// The address of the listener that it came through.
    advertised: Address,
    requester: Option<Arc<Requester>>,
    account: budget::Account,
}

impl Deref for Endpoint {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}

impl Endpoint {
    fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog.borrow())
    }

    fn rights(&self) -> Rights {
        Rights { acls: Arc::clone(&self.acls.borrow()), requester: self.requester.clone() }
    }
}

/// Serves the connections that this shard is dealt, for ever.
pub async fn serve(service: Service, offer: Offer, mut connections: Receiver<Accepted>) {
    let service = Rc::new(service);
    let site = match offer {
        Offer::Standalone(store) => Site::Standalone(store.into()),
        Offer::Joined(guest) => Site::Joined(joined::Site::new(guest).into()),
    };
    loop {
        let accepted = connections.receive().await;
        tokio::task::spawn_local(connection::serve(Rc::clone(&service), site.clone(), accepted));
    }
}

/// A partition's log, for a client that believes `current_epoch` to be its leader epoch.
fn find_log(
    topic: Option<&Arc<Topic>>,
    partition: i32,
    current_epoch: i32,
) -> Result<&Arc<Log>, ResponseError> {
    let log = topic
        .and_then(|topic| topic.partition(partition))
        .ok_or(ResponseError::UnknownTopicOrPartition)?;
    let log = log.as_ref().map_err(|_| ResponseError::KafkaStorageError)?;
    if current_epoch >= 0 {
        let bounds = log.bounds();
        // The source's elections do not move this leader. Only a new floor says that the log may have
        // been cut, and that the client must check its position.
        if current_epoch < bounds.epoch_floor {
            return Err(ResponseError::FencedLeaderEpoch);
        } else if current_epoch > bounds.leader_epoch {
            return Err(ResponseError::UnknownLeaderEpoch);
        }
    }
    Ok(log)
}
