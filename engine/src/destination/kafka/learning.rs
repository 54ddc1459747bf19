//! Finds out what a partition holds, after the node has been elected and before it answers anyone.
//!
//! The followers stand still meanwhile, since they follow this node. So the same steps serve whether the
//! node was a follower a moment ago or has just been started on an empty disk.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Notify;

use super::Joined;
use super::brokers::group;
use super::guard::{self, Replica};
use super::image::{Image, Place};
use super::replicas::ByPlace;
use super::seat::Seat;
use super::store::Mark;
use super::tenure::{Members, Tenure};
use crate::client::backoff;
use crate::log::{Adoption, OpenTransaction, Outline, Tails};
use crate::protocol::metadata_log::Partition;

/// What the replicas of one partition have come to.
pub struct Lesson {
    place: Place,
    leader_epoch: i32,
    pub mark: Mark,
    /// The replica whose log is gone on from.
    reference: i32,
    outline: Outline,
    high_watermark: i64,
    is_provisional: bool,
    /// Whether every replica has made every ordered cut.
    pub has_spent_orders: bool,
}

impl Lesson {
    pub fn into_seat(
        self,
        open_transactions: Vec<OpenTransaction>,
        members: Members,
        tails: &Tails,
        lag_max: Duration,
        attention: Arc<Notify>,
        now: Instant,
    ) -> Seat {
        let Self { leader_epoch, high_watermark, outline, .. } = self;
        let Mark { origin, orders, .. } = self.mark;
        let tenure = Tenure::new(members, outline.end, high_watermark, now);
        let adoption =
            Adoption { outline, high_watermark, leader_epoch, origin, open_transactions };
        Seat {
            leader_epoch,
            log: tails.adopt(self.place.0, adoption),
            orders,
            is_provisional: self.is_provisional,
            tenure: tenure.into(),
            lag_max,
            has_ended: false.into(),
            attention,
        }
    }
}

pub fn conclude(
    image: &Image,
    partition: &Partition,
    mark: Mark,
    surveys: &HashMap<i32, ByPlace<Replica>>,
) -> Result<Lesson, String> {
    let (place, stock, isr) =
        (partition.place(), image.stock(&partition.replicas), image.stock(&partition.isr));
    // A member of the ISR has all that is committed. Without one, any replica may be the one that has.
    // And where records of this very epoch exist, a replica that is left out could not be told from the rest.
    let needs_all = isr.is_empty() || mark.origin.last_epoch == Some(partition.leader_epoch);
    let mut replicas = Vec::new();
    for &id in &stock {
        match surveys.get(&id).and_then(|answers| answers.get(&place)) {
            Some(Ok(replica)) => replicas.push((id, replica.clone())),
            _ if !needs_all && !isr.contains(&id) => {}
            Some(Err(error)) => {
                return Err(format!("waiting for broker {id} to describe its replica: {error}"));
            }
            None => {
                return Err(format!(
                    "waiting for broker {id}, which is down and may have the newest records"
                ));
            }
        }
    }
    let (reference, outline) =
        guard::reference(&replicas, &isr, &mark.orders).ok_or("it has no stock replica")?;
    let is_void =
        |replica: &Replica| guard::valid_part(&replica.outline, &mark.orders) != replica.outline;
    let void: Vec<_> =
        replicas.iter().filter(|(_, replica)| is_void(replica)).map(|(id, _)| *id).collect();
    let trusted = replicas.iter().filter(|(id, _)| *id == reference || isr.contains(id));
    Ok(Lesson {
        place,
        leader_epoch: partition.leader_epoch,
        reference,
        high_watermark: trusted
            .clone()
            .map(|(_, replica)| replica.high_watermark)
            .fold(0, i64::max)
            .min(outline.end),
        is_provisional: trusted.into_iter().any(|(id, Replica { outline: log, .. })| {
            (void.contains(id) && (*id == reference || log.end > outline.start))
                || log.end < outline.end
        }),
        has_spent_orders: !mark.orders.is_empty()
            && void.is_empty()
            && replicas.len() == stock.len(),
        outline,
        mark,
    })
}

impl Joined {
    /// Gives each of `places` a seat, unless the node stops leading it.
    pub(super) async fn learn(self: Rc<Self>, mut places: Vec<Place>) {
        for failures in 0.. {
            let image = self.image();
            let leads = |&place: &Place| {
                image.at(place).is_some_and(|(_, partition)| self.leads(&image, partition))
            };
            let asked: Vec<_> = places.iter().copied().filter(leads).collect();
            let mut errors = self.try_to_learn(&image, &asked).await;
            places.retain(|place| match errors.remove(place) {
                Some(error) => self.unseated.borrow_mut().insert(*place, error).is_some(),
                None => self.unseated.borrow_mut().remove(place).is_none(),
            });
            self.attention.notify_one();
            if places.is_empty() {
                return;
            }
            tokio::time::sleep(backoff(failures) / 5).await;
        }
    }

    /// Returns why some are left without a seat.
    async fn try_to_learn(&self, image: &Image, places: &[Place]) -> HashMap<Place, String> {
        let partitions = || places.iter().filter_map(|&place| image.at(place));
        let replicas = partitions().flat_map(|(_, partition)| {
            let live =
                image.stock(&partition.replicas).into_iter().filter(|id| !image.brokers[id].fenced);
            live.map(|id| (id, partition.place()))
        });
        let survey = async |(id, places): (i32, Vec<_>)| {
            (id, self.replicas(image, id).survey(&places).await)
        };
        let surveys = join_all(group(replicas).into_iter().map(survey)).await.into_iter().collect();
        // The last leader's mark must be here. A topic that is only being evicted has none.
        let caught_up = self.catch_up().await;

        let (mut lessons, mut errors) = (Vec::new(), HashMap::new());
        for (topic, partition) in partitions() {
            let is_mirrored = self.wishes.borrow().contains_key(&topic.name);
            let ready = if is_mirrored || topic.is_fenced() { caught_up.clone() } else { Ok(()) };
            match ready
                .and_then(|()| conclude(image, partition, self.mark(partition.place()), &surveys))
            {
                Ok(lesson) => lessons.push(lesson),
                Err(error) => _ = errors.insert(partition.place(), error),
            }
        }
        let is_spent = |lesson: &&Lesson| {
            lesson.has_spent_orders && !self.store.tables.borrow().homes.contains_key(&lesson.place)
        };
        let spent: Vec<_> = lessons
            .iter()
            .filter(is_spent)
            .map(|lesson| (lesson.place, lesson.leader_epoch, ()))
            .collect();
        // An order that stays is harmless for a log that has records.
        let _ = self.write_marks(&spent, |mark, ()| mark.orders.clear()).await;

        let mut seats = Vec::new();
        for (id, lessons) in group(lessons.into_iter().map(|lesson| (lesson.reference, lesson))) {
            let places: Vec<_> = lessons.iter().map(|lesson| lesson.place).collect();
            let open = self.replicas(image, id).open_transactions(&places).await;
            for lesson in lessons {
                let open = open.as_ref().map_err(String::clone).and_then(|open| {
                    open.get(&lesson.place)
                        .cloned()
                        .unwrap_or(Err(format!("broker {id} does not describe the producers")))
                });
                match open {
                    Ok(open) => seats.push((lesson.place, self.make_seat(image, lesson, open))),
                    Err(error) => _ = errors.insert(lesson.place, error),
                }
            }
        }
        if !seats.is_empty() {
            self.change_seats(|all| all.extend(seats));
        }
        errors
    }

    fn make_seat(
        &self,
        image: &Image,
        mut lesson: Lesson,
        open: Vec<OpenTransaction>,
    ) -> Arc<Seat> {
        let (topic, partition) = image.at(lesson.place).expect("the lesson is from this image");
        let members = Members::of(image, topic, partition, self.defaults.min_isr);
        lesson.mark.orders = self.mark(lesson.place).orders;
        let (lag_max, attention) = (self.config.lag_time_max, Arc::clone(&self.attention));
        let legacy = self.legacies.borrow_mut().remove(&lesson.place);
        let seat = lesson.into_seat(open, members, &self.tails, lag_max, attention, Instant::now());
        legacy.into_iter().for_each(|legacy| seat.tenure().inherit(legacy));
        seat.into()
    }
}
