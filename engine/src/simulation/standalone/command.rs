//! What an operator asks of a node.

use crate::client::Connection;
use crate::config::Pattern;
use crate::protocol::admin::{
    AddTopicsToMirror, AlterMirror, Outcome, PauseMirror, Promotion, RecoverMirror, Refusal,
    RemoveTopicsFromMirror,
};
use crate::simulation::history::{chance, pick};
use crate::simulation::kafka::TOPICS;
use crate::state::{PartitionState, StartFrom};

/// The first node's mirror of the model.
pub const OF_KAFKA: &str = "kafka";
/// Each node's mirror of the other.
pub const OF_PEER: &str = "peer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Add {
        truncate: bool,
    },
    Recover {
        truncate: bool,
    },
    /// It has the mirror start anew with its source.
    Alter,
    Pause,
    Resume,
    Failover,
    Promote,
}

impl Verb {
    /// Mostly one that moves a topic on from `state`.
    pub fn choose(state: PartitionState) -> Self {
        use Verb::{Alter, Failover, Pause, Promote, Resume};
        let truncate = chance(55);
        let (add, recover) = (Self::Add { truncate }, Self::Recover { truncate });
        match state {
            _ if chance(12) => pick(&[add, recover, Alter, Pause, Resume, Failover, Promote]),
            PartitionState::Unknown => add,
            PartitionState::Stopped => pick(&[add, add, add, add, add, Failover]),
            PartitionState::Mirroring => pick(&[Failover, Failover, Promote, Pause]),
            PartitionState::Paused => pick(&[Resume, Resume, Failover]),
            PartitionState::Failed => pick(&[recover, recover, Failover]),
            PartitionState::Preparing | PartitionState::Stopping => Failover,
        }
    }

    pub fn ends_mirroring(self) -> bool {
        matches!(self, Self::Failover | Self::Promote)
    }

    pub fn may_cut(self) -> bool {
        matches!(self, Self::Add { .. } | Self::Recover { .. })
    }

    pub fn truncates(self) -> bool {
        matches!(self, Self::Add { truncate: true } | Self::Recover { truncate: true })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Command {
    pub node: usize,
    pub verb: Verb,
    pub mirror: &'static str,
    /// Without one, all.
    pub topic: Option<&'static str>,
}

impl Command {
    /// The topics that it may change, each with the node.
    pub fn targets(self) -> impl Iterator<Item = (usize, &'static str)> {
        let named =
            TOPICS.into_iter().filter(move |&name| self.topic.is_none_or(|one| one == name));
        named.map(move |name| (self.node, name))
    }

    pub async fn send(self, connection: &mut Connection) -> Option<Result<Outcome, Refusal>> {
        let (mirror, dry_run) = (self.mirror.to_owned(), false);
        let topics: Option<Pattern> = self.topic.map(|name| name.parse().unwrap());
        let answer = match self.verb {
            Verb::Add { truncate } => {
                let topics = topics.unwrap_or_else(|| TOPICS.join(",").parse().unwrap());
                let (exclude, from) = (None, StartFrom::Earliest);
                let call = AddTopicsToMirror { mirror, topics, exclude, from, truncate, dry_run };
                connection.call_admin(&call).await
            }
            Verb::Recover { truncate } => {
                connection.call_admin(&RecoverMirror { mirror, topics, truncate, dry_run }).await
            }
            Verb::Alter => {
                let set = [("fetch.max.wait.ms", pick(&["200", "400"]))].into_iter().collect();
                let call = AlterMirror { mirror: Some(mirror), set, ..Default::default() };
                connection.call_admin(&call).await
            }
            Verb::Pause | Verb::Resume => {
                let paused = self.verb == Verb::Pause;
                connection.call_admin(&PauseMirror { mirror, topics, paused, dry_run }).await
            }
            Verb::Failover | Verb::Promote => {
                let terms = Promotion { quiet_period_ms: 100, timeout_ms: 1500 };
                let promote = (self.verb == Verb::Promote).then_some(terms);
                let call = RemoveTopicsFromMirror { mirror, topics, promote, ..Default::default() };
                connection.call_admin(&call).await
            }
        };
        answer.ok()
    }
}
