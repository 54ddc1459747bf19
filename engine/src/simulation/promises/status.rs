//! Status never looks better than the truth. What is unknown is shown as unknown.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Event, Seen, Verdict, ensure};
use crate::destination::kafka::Seat;
use crate::simulation::joined::cluster::Cluster;
use crate::simulation::kafka::{Kafka, Place};
use crate::simulation::standalone::command::OF_KAFKA;
use crate::state::PartitionState::{Failed, Mirroring, Paused};

const PROMISE: &str = "promise 5, status";

/// More than an answer takes to arrive.
const TRAVEL_MS: u64 = 50;
/// A lag that is older than this must be shown as unknown.
const SILENCE_MS_MAX: u64 = 5500;

#[derive(Default)]
pub struct Checker {
    /// Where each copy ended at the last look, and whether it had skipped offsets by then.
    ends: BTreeMap<(usize, Place), (i64, bool)>,
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        match event {
            Event::Ordered(command) if command.verb.may_cut() => self.ends.clear(),
            Event::Seen(seen) if !seen.is_doomed(kafka) => {
                check_lag(seen)?;
                if seen.mirror() == OF_KAFKA {
                    check_against_source(seen, kafka)?;
                    self.check_losses(seen, kafka)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn check_losses(&mut self, seen: &Seen, kafka: &Kafka) -> Verdict {
        let (end, had_skipped) = self.ends.remove(&(seen.node, seen.place)).unwrap_or_default();
        ensure!(!had_skipped || !seen.row.lost_ranges.is_empty(), "{seen} shows no lost range");
        let offered_until = kafka.partition(seen.place).past.served_until.max(end);
        if matches!(seen.row.state, Mirroring | Paused) {
            let has_skipped = end > 0 && seen.log.start > offered_until;
            self.ends.insert((seen.node, seen.place), (seen.log.end, has_skipped));
        }
        Ok(())
    }
}

fn check_lag(seen: &Seen) -> Verdict {
    let row = &seen.row;
    ensure!(row.state != Failed || row.error_message.is_some(), "{seen} gives no reason");
    let Some(lag) = row.lag else { return Ok(()) };
    ensure!(
        row.state == Mirroring && row.last_contact_age_ms.is_some_and(|ms| ms <= SILENCE_MS_MAX),
        "{seen} shows a lag that it cannot know: {row:?}"
    );
    ensure!(
        row.destination_offset <= Some(seen.log.end)
            && row.source_offset.is_some_and(|source| lag >= source - seen.log.end),
        "{seen} ends at {}, and shows {row:?}",
        seen.log.end
    );
    Ok(())
}

fn check_against_source(seen: &Seen, kafka: &Kafka) -> Verdict {
    let (row, past) = (&seen.row, &kafka.partition(seen.place).past);
    let end_since = |age_ms| past.least_end_since(seen.asked_at - Duration::from_millis(age_ms));
    if let Some((offset, age_ms)) = row.source_offset.zip(row.last_contact_age_ms) {
        let end = end_since(age_ms + TRAVEL_MS);
        ensure!(offset >= end, "{seen} shows the source at {offset} {age_ms} ms ago, not at {end}");
    }
    if let Some(age_ms) = row.recovery_point_age_ms {
        let (stable, end) = (seen.log.stable, end_since(age_ms));
        ensure!(
            stable >= end,
            "{seen} claims all that the source had {age_ms} ms ago, which was {end}, and has {stable}"
        );
    }
    Ok(())
}

/// What a joined node shows as copied is on every stock replica that could be elected.
pub fn of_seat(cluster: &Cluster, seat: &Seat) -> Verdict {
    let shown = seat.log.bounds().replicated();
    let counts = seat.leader_epoch == cluster.partition().leader_epoch && !seat.is_provisional;
    for (id, log) in cluster.in_sync().filter(|_| counts && shown.start < shown.end) {
        let end = log.records.len() as i64;
        ensure!(end >= shown.end, "{} counts as copied, and broker {id} ends at {end}", shown.end);
    }
    Ok(())
}
