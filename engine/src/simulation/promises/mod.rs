//! One checker for each promise of `docs/guarantees.md`, and one for its rule about group offsets.
//!
//! They are told what is done to the nodes and what is seen of them, and know nothing of the workload.

pub mod failover;
pub mod isolation;
pub mod nothing_lost;
mod offsets;
pub mod read_only;
pub mod same_records;
pub mod status;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use super::batches::{Record, Snapshot};
use super::coverage::Coverage;
use super::kafka::{Kafka, Place};
use super::standalone::command::{Command, OF_KAFKA, OF_PEER};
use crate::destination::Commit;
use crate::protocol::admin::{Description, Outcome, Refusal};

/// The error says what is wrong.
pub type Verdict = Result<(), String>;

/// Fails in the name of the module's `PROMISE`.
macro_rules! ensure {
    ($holds:expr, $($text:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!("{PROMISE}: {}", format_args!($($text)*)));
        }
    };
}
use ensure;

/// One partition of one node: what `describe` has said, and how it was a moment later.
#[derive(Clone)]
pub struct Seen {
    pub node: usize,
    pub place: Place,
    pub asked_at: Instant,
    pub row: Description,
    pub log: Rc<Snapshot>,
    pub is_writable: bool,
    pub was_complete: bool,
    pub commit: Option<Commit>,
    /// The node's.
    pub directory: PathBuf,
}

impl Seen {
    pub fn mirror(&self) -> &'static str {
        if self.row.mirror == OF_KAFKA { OF_KAFKA } else { OF_PEER }
    }

    /// As in [`Command::targets`].
    fn target(&self) -> (usize, &'static str) {
        (self.node, self.place.0)
    }

    /// Whether the node may fail it over by itself at any time.
    fn is_doomed(&self, kafka: &Kafka) -> bool {
        self.mirror() == OF_KAFKA && kafka.topics[self.place.0].was_deleted
    }
}

impl std::fmt::Display for Seen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{} on node {} ({})", self.place.0, self.place.1, self.node, self.row.state)
    }
}

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Ordered(Command),
    Answered {
        command: Command,
        sent_at: Instant,
        /// `None` if the node has crashed.
        answer: Option<&'a Result<Outcome, Refusal>>,
        can_save: bool,
    },
    /// With the record, if it is acknowledged.
    Produced {
        node: usize,
        place: Place,
        record: Option<Record>,
    },
    Restarted(usize),
    Seen(&'a Seen),
}

#[derive(Default)]
pub struct Checkers {
    same_records: same_records::Checker,
    read_only: read_only::Checker,
    failover: failover::Checker,
    nothing_lost: nothing_lost::Checker,
    status: status::Checker,
    offsets: offsets::Checker,
    coverage: Coverage,
}

impl Checkers {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        self.coverage.note(event, kafka);
        self.same_records.check(event, kafka)?;
        self.read_only.check(event, kafka)?;
        self.failover.check(event, kafka)?;
        self.nothing_lost.check(event, kafka)?;
        self.status.check(event, kafka)?;
        isolation::check(event, kafka)?;
        self.offsets.check(event, kafka)
    }
}
