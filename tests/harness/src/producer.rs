//! The stock Java producer: chosen records, transactions and background load.

use serde::Serialize;
use serde_json::json;

use crate::Settings;
use crate::driver::Session;

/// A record to write. Text is sent as Latin-1, so any byte can be spelled.
#[derive(Clone, Debug, Default, Serialize)]
pub struct NewRecord {
    key: Option<String>,
    value: Option<String>,
    headers: Vec<(String, Option<String>)>,
    timestamp: Option<i64>,
    padding: usize,
}

impl NewRecord {
    /// A record with a value and a null key. The default record has neither.
    pub fn value(value: impl Into<String>) -> Self {
        Self { value: Some(value.into()), ..Self::default() }
    }

    /// Gives it a key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header.
    pub fn header(mut self, key: &str, value: Option<&str>) -> Self {
        self.headers.push((key.to_owned(), value.map(str::to_owned)));
        self
    }

    /// Gives it a timestamp in place of the producer's clock.
    pub fn at(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Lengthens the value by `bytes` random letters.
    pub fn padded(self, bytes: usize) -> Self {
        Self { padding: bytes, ..self }
    }
}

impl From<&str> for NewRecord {
    fn from(value: &str) -> Self {
        Self::value(value)
    }
}

/// A stock producer. Dropping it leaves an open transaction open.
pub struct Producer(Session);

impl Producer {
    pub(crate) fn open(address: &str, config: Settings) -> Result<Self, String> {
        // Only the flush at the end of `send` closes a batch, so tests decide what is in each.
        let defaults = [("linger.ms", "20000"), ("batch.size", "262144")];
        Session::try_open("producer", address, &[&defaults, config].concat()).map(Self)
    }

    /// Writes `records` as one batch, if they fit in 256 KiB, and returns their offsets.
    ///
    /// A transactional producer begins a transaction unless it is in one.
    #[track_caller]
    pub fn send<R: Into<NewRecord>>(
        &self,
        topic: &str,
        partition: i32,
        records: impl IntoIterator<Item = R>,
    ) -> Vec<i64> {
        self.try_send(topic, partition, records).expect("the records are acknowledged")
    }

    /// Like [`Self::send`], but returns the exception as text.
    pub fn try_send<R: Into<NewRecord>>(
        &self,
        topic: &str,
        partition: i32,
        records: impl IntoIterator<Item = R>,
    ) -> Result<Vec<i64>, String> {
        let records: Vec<NewRecord> = records.into_iter().map(Into::into).collect();
        self.0
            .try_call("send", json!({ "topic": topic, "partition": partition, "records": records }))
    }

    /// Commits the transaction. Kafka writes the markers a moment later.
    pub fn commit(&self) {
        self.0.call("commit", json!({}))
    }

    /// Aborts the transaction. Kafka writes the markers a moment later.
    pub fn abort(&self) {
        self.0.call("abort", json!({}))
    }

    /// Commits or aborts the transaction. An error is the exception as text.
    pub fn try_end(&self, commits: bool) -> Result<(), String> {
        self.0.try_call(if commits { "commit" } else { "abort" }, json!({}))
    }
}

/// An idempotent producer that writes in the background. Keys count up from 0.
pub struct Load(Session);

impl Load {
    pub(crate) fn start(address: &str, topic: &str, rate: u64, record_bytes: usize) -> Self {
        let session = Session::open("producer", address, &[]);
        session.call::<()>(
            "startLoad",
            json!({ "topic": topic, "rate": rate, "bytes": record_bytes }),
        );
        Self(session)
    }

    pub(crate) fn fill(address: &str, topic: &str, count: u64, record_bytes: usize) {
        let arguments = json!({ "topic": topic, "count": count, "bytes": record_bytes });
        Session::open("producer", address, &[]).call("fill", arguments)
    }

    /// Stops, and returns how many records were written. Panics if any write failed.
    pub fn stop(self) -> u64 {
        self.0.call("stopLoad", json!({}))
    }
}
