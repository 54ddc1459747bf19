//! Keeps in touch with a leader while its partitions are fetched from followers (KIP-392).
//!
//! A follower that has fallen behind does not say so, and its log may start later than the leader's.
//! So only records come from it. The lag, the recovery point and the log start come from the leader.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::doubts::list_starts;
use super::router::Router;
use crate::client::{ClientError, Connection};
use crate::protocol::LATEST;

const INTERVAL: Duration = Duration::from_millis(250);

/// Asks `leader` for its offsets, for as long as a partition of it is fetched from a follower.
pub(super) async fn watch_leader(router: Rc<Router>, leader: i32) {
    let outcome = match router.connect(leader).await {
        Ok(connection) => poll(&router, leader, connection).await.is_ok(),
        Err(_) => false,
    };
    router.watched_leaders.borrow_mut().remove(&leader);
    if !outcome {
        // Fetching from the leader meets the same trouble, and reports it.
        router.following(leader).iter().for_each(|(slot, _)| router.leave_follower(slot));
    }
}

async fn poll(
    router: &Rc<Router>,
    leader: i32,
    mut connection: Connection,
) -> Result<(), ClientError> {
    loop {
        let (slots, sent_at) = (router.following(leader), Instant::now());
        if slots.is_empty() {
            return Ok(());
        }
        let asked: Vec<_> = slots
            .iter()
            .map(|(slot, leader)| (slot.assignment.partition.clone(), *leader))
            .collect();
        let ends = connection.list_offsets(&asked, LATEST).await?;
        let known = slots.iter().map(|(slot, _)| slot.assignment.log.bounds().start);
        let starts = list_starts(&mut connection, &asked, known).await?;
        for (slot, leader) in slots {
            let (partition, log) = (&slot.assignment.partition, &slot.assignment.log);
            if slot.progress.borrow().followed_leader() != Some(leader) {
                continue;
            }
            match (starts.get(partition), ends.get(partition)) {
                (Ok(start), Ok(end)) if (0..=end.min(log.bounds().end)).contains(&start) => {
                    log.advance_start(start);
                    slot.progress.borrow_mut().handle_leader_end(
                        end,
                        sent_at,
                        Instant::now(),
                        log.bounds(),
                    );
                }
                _ => router.leave_follower(&slot),
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
