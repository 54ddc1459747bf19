//! Consumer groups: their members, and their committed offsets.

use serde::Deserialize;
use serde_json::json;

use crate::driver::Session;
use crate::{Client, Settings, wait_for};

/// What a group has committed for a partition.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Commit {
    /// Where the group goes on.
    pub offset: i64,
    /// The application's own text.
    pub metadata: String,
    /// The leader epoch of the last record read.
    pub leader_epoch: Option<i32>,
}

/// What a [`Member`] has been through.
#[derive(Clone, Debug, Deserialize)]
pub struct MemberState {
    /// The generation that it last joined.
    pub generation: i32,
    /// The partitions that it has now, sorted.
    pub assigned: Vec<i32>,
    /// Every partition that it has had to give up.
    pub revoked: Vec<i32>,
    /// The partition and offset of every record that it has got.
    pub received: Vec<(i32, i64)>,
    /// The exception that ended its polling.
    pub error: Option<String>,
}

/// A stock consumer that polls in the background and commits only when told to.
///
/// Dropped, it falls silent without leaving its group, as if it had died.
pub struct Member(Session);

impl Member {
    /// What it has been through so far.
    pub fn state(&self) -> MemberState {
        self.0.call("state", json!({}))
    }

    /// Waits for `count` records in all, and returns their partitions and offsets, sorted.
    #[track_caller]
    pub fn receive(&self, count: usize) -> Vec<(i32, i64)> {
        let is_done = |state: &MemberState| state.received.len() >= count || state.error.is_some();
        let mut state = wait_for("the member's records", || self.state(), is_done);
        assert_eq!(state.error, None);
        state.received.sort_unstable();
        state.received
    }

    /// Waits for an exception, and returns it as text.
    #[track_caller]
    pub fn wait_for_error(&self) -> String {
        let error = wait_for("the member to fail", || self.state().error, Option::is_some);
        error.expect("an error was accepted")
    }

    /// Commits its positions.
    #[track_caller]
    pub fn commit(&self) {
        self.0.call("commit", json!({}))
    }

    /// Closes it in good order. Unless it is a static member, it leaves its group.
    #[track_caller]
    pub fn close(self) {
        self.0.call("close", json!({}))
    }
}

impl Client {
    /// A new member of `group` that reads `topic`, from its start if nothing is committed.
    pub fn join(&self, group: &str, topic: &str, config: Settings) -> Member {
        let defaults = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("auto.offset.reset", "earliest"),
            ("heartbeat.interval.ms", "100"),
            // Closing waits for the fetch in flight.
            ("fetch.max.wait.ms", "50"),
        ];
        // An empty value takes a default away.
        let mut settings = [&defaults, config].concat();
        settings.retain(|(key, _)| !config.contains(&(key, "")));
        let session = Session::open("consumer", self.address(), &settings);
        session.call::<()>("subscribe", json!({ "topic": topic }));
        Member(session)
    }

    /// Commits an offset of partition 0 for a group that has no members.
    #[track_caller]
    pub fn commit(&self, group: &str, topic: &str, offset: i64) {
        self.try_commit(&[group], topic, offset, "").expect("the commit is accepted");
    }

    /// Like [`Self::commit`], for many groups and with metadata. An error is the exception as text.
    pub fn try_commit(
        &self,
        groups: &[impl AsRef<str>],
        topic: &str,
        offset: i64,
        metadata: &str,
    ) -> Result<(), String> {
        let groups: Vec<_> = groups.iter().map(AsRef::as_ref).collect();
        let arguments =
            json!({ "groups": groups, "topic": topic, "offset": offset, "metadata": metadata });
        self.session.try_call("commit", arguments)
    }

    /// What `group` has committed for a partition.
    pub fn last_commit(&self, group: &str, topic: &str, partition: i32) -> Option<Commit> {
        self.try_last_commit(group, topic, partition).expect("the commits are listed")
    }

    /// Like [`Self::last_commit`], but returns the exception as text.
    pub fn try_last_commit(
        &self,
        group: &str,
        topic: &str,
        partition: i32,
    ) -> Result<Option<Commit>, String> {
        let arguments = json!({ "group": group, "topic": topic, "partition": partition });
        self.session.try_call("lastCommit", arguments)
    }

    /// The offset that `group` has committed for partition 0.
    pub fn committed(&self, group: &str, topic: &str) -> Option<i64> {
        self.last_commit(group, topic, 0).map(|commit| commit.offset)
    }

    /// Waits until `group` has committed exactly `offset` for a partition.
    #[track_caller]
    pub fn wait_for_commit(&self, group: &str, topic: &str, partition: i32, offset: i64) -> Commit {
        let what = format!("{group} to be at {offset} of {topic}-{partition}");
        let is_there = |found: &Option<Commit>| found.as_ref().is_some_and(|c| c.offset == offset);
        let found = wait_for(&what, || self.last_commit(group, topic, partition), is_there);
        found.expect("a commit was accepted")
    }
}
