//! When the copy last had all that its source had. A compacted source removes a tombstone or a marker
//! `delete.retention.ms` after it was written, so a copy that is behind for longer can miss one.

use serde::{Deserialize, Serialize};

use super::Log;

/// A first copy takes a while, whatever the topic's settings are.
const FIRST_COPY_MS_MIN: i64 = 10 * 60 * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Complete {
    pub(super) at_ms: i64,
    /// It has never been complete, and `at_ms` is when its first batch came.
    pub(super) first_copy: bool,
}

/// How likely it is that the source has removed a tombstone that the copy needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TombstoneRisk {
    None,
    /// More than half the time is gone.
    Near,
    /// Any gap may have held one.
    Real,
}

impl Log {
    /// Notes that the copy has everything that the source had at `at_ms`, which was the offsets up
    /// to `until`. That alone causes a sync
    /// only once in each `step_ms`, so after a restart the time can be that much too early.
    pub fn note_complete(&self, at_ms: i64, until: i64, step_ms: i64) {
        let mut contents = self.contents();
        if !std::mem::replace(&mut contents.summary.was_complete, true) {
            contents.revision += 1;
            contents.complete_revision = contents.revision;
            match &contents.tail {
                Some(tail) => tail.hurry(),
                None => self.settings.space.hurry_sync(),
            }
        }
        // That the source was empty at some time says nothing about a first copy that began later.
        let has_records = until > contents.summary.start_offset;
        let Some(complete) = contents
            .summary
            .complete
            .as_mut()
            .filter(|known| known.at_ms < at_ms || (known.first_copy && has_records))
        else {
            return;
        };
        let due = complete.first_copy || complete.at_ms / step_ms != at_ms / step_ms;
        *complete = Complete { at_ms, first_copy: false };
        contents.revision += u64::from(due);
    }

    /// Whether the first copy is over.
    pub fn was_complete(&self) -> bool {
        self.contents().summary.was_complete
    }

    /// Whether a restart would still know that the first copy is over. If not, it would let group
    /// offsets run ahead of this partition.
    pub fn stays_complete(&self) -> bool {
        let contents = self.contents();
        match &contents.tail {
            Some(tail) => tail.is_recorded_complete(),
            None => contents.synced_revision >= contents.complete_revision,
        }
    }

    /// The risk for a source whose tombstones last for `life_ms`.
    pub fn tombstone_risk(&self, life_ms: i64, now_ms: i64) -> TombstoneRisk {
        let summary = &self.contents().summary;
        // A log without records has nothing that a tombstone could be about.
        let Some(complete) = summary.complete.filter(|_| summary.start_offset < summary.end_offset)
        else {
            return TombstoneRisk::None;
        };
        let allowed_ms = if complete.first_copy { life_ms.max(FIRST_COPY_MS_MIN) } else { life_ms };
        match now_ms - complete.at_ms {
            behind_ms if behind_ms > allowed_ms => TombstoneRisk::Real,
            behind_ms if behind_ms > allowed_ms / 2 => TombstoneRisk::Near,
            _ => TombstoneRisk::None,
        }
    }
}
