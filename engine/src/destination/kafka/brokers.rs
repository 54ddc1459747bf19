//! Requests to the stock brokers of the destination, under the node's own credentials.

use std::collections::BTreeMap;

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::protocol::{Request, StrBytes};

use super::image::Image;
use crate::client::{ClientError, ClientSettings, Connection, Links};
use crate::config::Address;
use crate::protocol::error_name;

/// The connections of one thread.
pub struct Brokers {
    links: Links,
    listener: String,
}

/// Turns an error code of the destination's into words.
pub fn check(code: i16, message: Option<&StrBytes>) -> Result<(), String> {
    let Some(error) = code.err() else { return Ok(()) };
    let name = error_name(error);
    let detail = match message.filter(|message| !message.is_empty()) {
        _ if name.ends_with("AUTHORIZATION_FAILED") => {
            "; the node's principal lacks a right".into()
        }
        Some(message) => format!(" ({})", message.escape_debug()),
        None => String::new(),
    };
    Err(format!("the destination answers {name}{detail}"))
}

/// `items` under their keys, as requests and connections take them.
pub fn group<K: Ord, V>(items: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    items.into_iter().for_each(|(key, item)| groups.entry(key).or_default().push(item));
    groups
}

impl Brokers {
    pub fn new(settings: ClientSettings, listener: String, cluster_id: String) -> Self {
        Self { links: Links::new(settings, Some(cluster_id)), listener }
    }

    pub fn address(&self, image: &Image, id: i32) -> Result<Address, String> {
        let broker =
            image.brokers.get(&id).ok_or_else(|| format!("broker {id} is not registered"))?;
        broker.address(&self.listener).ok_or_else(|| {
            format!(
                "broker {id} has no listener {}; check inter.broker.listener.name",
                self.listener
            )
        })
    }

    /// A connection that is not shared.
    pub async fn connect(&self, image: &Image, id: i32) -> Result<Connection, String> {
        self.links.open(&self.address(image, id)?).await.map_err(|error| error.to_string())
    }

    /// See [`Links::with`].
    pub async fn with<T>(
        &self,
        image: &Image,
        id: i32,
        exchange: impl AsyncFn(&mut Connection) -> Result<T, ClientError>,
    ) -> Result<T, String> {
        let exchanged = self.links.with(&self.address(image, id)?, exchange).await;
        exchanged.map_err(|error| format!("broker {id} of the destination, at {error}"))
    }

    /// Sends `request` at the best version up to `version_max`.
    pub async fn call<R: Request>(
        &self,
        image: &Image,
        id: i32,
        request: &R,
        version_max: i16,
    ) -> Result<R::Response, String> {
        let call = async |connection: &mut Connection| {
            connection.call_at(request, connection.version::<R>()?.min(version_max)).await
        };
        self.with(image, id, call).await
    }

    /// As [`Brokers::call`], to the first stock broker that answers.
    pub async fn call_any<R: Request>(
        &self,
        image: &Image,
        request: &R,
        version_max: i16,
    ) -> Result<R::Response, String> {
        let mut answer = Err("no stock broker of the destination is up".into());
        for (id, _) in image.live_stock() {
            answer = self.call(image, id, request, version_max).await;
            if answer.is_ok() {
                break;
            }
        }
        answer
    }
}
