//! The stock Java consumer, following a topic from given offsets for as long as it is polled.

use serde::Deserialize;
use serde_json::json;

use crate::driver::Session;
use crate::{Client, Settings};

/// A record in brief.
#[derive(Debug, Deserialize)]
pub struct Glimpse {
    /// Its offset.
    pub offset: i64,
    /// Its key.
    pub key: Option<String>,
    /// The CRC-32C of its value.
    pub checksum: u32,
}

/// How far one poll has come in one partition.
#[derive(Debug, Deserialize)]
pub struct Advance {
    /// The partition's number.
    pub partition: i32,
    /// The records on the way, which can be none.
    pub records: Vec<Glimpse>,
    /// Where the consumer goes on.
    pub position: i64,
}

/// A stock consumer without a group. It never resets its position.
pub struct Reader(Session);

impl Reader {
    /// Waits a moment for records. An error is the exception as text.
    pub fn poll(&self) -> Result<Vec<Advance>, String> {
        self.0.try_call("poll", json!({}))
    }
}

impl Client {
    /// A new reader of `topic`, with an offset to start at for each partition.
    pub fn follow(&self, topic: &str, offsets: &[i64], config: Settings) -> Reader {
        let session = Session::open("reader", self.address(), config);
        session.call::<()>("assign", json!({ "topic": topic, "offsets": offsets }));
        Reader(session)
    }
}
