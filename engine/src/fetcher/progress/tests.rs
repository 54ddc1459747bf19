use super::*;

const LEADER: Leader = Leader { id: 1, epoch: 4 };

struct Rig {
    progress: Progress,
    config: MirrorConfig,
    start: Instant,
}

fn log(stable: i64, end: i64) -> Bounds {
    Bounds { stable, end, ..Bounds::default() }
}

impl Rig {
    fn led() -> Self {
        let start = Instant::now();
        let mut progress = Progress::new(start);
        progress.handle_view(Ok(LEADER), start, start);
        Self { progress, config: MirrorConfig::for_tests(), start }
    }

    fn at(&self, ms: u64) -> Instant {
        self.start + Duration::from_millis(ms)
    }

    fn answer(&mut self, ms: u64, high_watermark: i64, last_stable: i64, log: Bounds) -> Route {
        let now = self.at(ms);
        let committed = self.progress.route(&self.config, now).unwrap().committed;
        self.progress.handle_answer(high_watermark, last_stable, committed, log, now);
        self.progress.handle_contact(now, now, log);
        self.progress.route(&self.config, now).unwrap()
    }

    fn status(&self, ms: u64) -> Status {
        self.progress.status(&self.config, self.at(ms))
    }
}

#[test]
fn a_follower_that_has_fallen_behind_hides_no_lag_and_is_left() {
    let mut rig = Rig::led();
    rig.config.rack = Some("near".into());
    rig.progress.handle_referral(2, rig.at(0));
    let mut poll = |ms| {
        let now = rig.at(ms);
        rig.progress.handle_leader_end(20, now, now, log(10, 10));
        let route = rig.progress.route(&rig.config, now).unwrap();
        if route.role == Role::Follower {
            rig.progress.handle_answer(10, 10, true, log(10, 10), now);
        }
        let status = rig.status(ms);
        assert_eq!((status.source_offset, status.complete_at), (Some(20), None));
        (route.broker, route.role)
    };
    assert_eq!(
        [0, 2900, 3100].map(&mut poll),
        [(2, Role::Follower), (2, Role::Follower), (1, Role::Leader)]
    );
    assert_eq!(rig.progress.route(&rig.config, rig.at(13_100)).unwrap().role, Role::Referrer);
}

#[test]
fn a_marker_past_the_lso_is_fetched_after_a_second() {
    let mut rig = Rig::led();
    assert!(rig.answer(0, 13, 10, log(5, 10)).committed);
    assert!(!rig.answer(1000, 13, 10, log(5, 10)).committed);
    assert!(!rig.answer(1010, 13, 10, log(10, 13)).committed);
    assert!(rig.status(1010).note.unwrap().contains("open transaction"));
    assert!(rig.answer(1020, 14, 14, log(14, 14)).committed);
}

#[test]
fn a_marker_is_missing_once_the_whole_log_has_twice_come_without_it() {
    let mut rig = Rig::led();
    let mut check = |ms, log_end| {
        rig.answer(ms, 20, 20, log(5, log_end));
        rig.progress.check_markers(log(5, log_end))
    };
    assert_eq!(
        [check(0, 15), check(5000, 15), check(5001, 20), check(5002, 20), check(6001, 20)],
        [None, None, Some(Missing::Perhaps), None, Some(Missing::Surely)]
    );
}

#[test]
fn a_copy_that_starts_beyond_the_lso_does_not_keep_asking_for_committed_records() {
    let mut rig = Rig::led();
    assert!(rig.answer(0, 13, 10, log(10, 13)).committed);
    assert!(!rig.answer(50, 13, 10, log(10, 13)).committed);
}

#[test]
fn a_backlog_keeps_its_lane_however_long_it_waits_for_its_turn() {
    let mut rig = Rig::led();
    (0..2).for_each(|ms| _ = rig.answer(ms, 100, 100, log(10, 10)));
    assert!(rig.progress.route(&rig.config, rig.at(60_000)).unwrap().backlog);
}

#[test]
fn a_backlog_gets_a_lane_and_larger_fetches_until_it_is_gone() {
    let mut rig = Rig::led();
    assert!(!rig.answer(0, 100, 100, log(10, 10)).backlog);
    assert!(rig.answer(1, 100, 100, log(20, 20)).backlog);
    assert_eq!(rig.progress.fetch_size(&rig.config), 2 << 20);
    assert!(rig.answer(2, 100, 100, log(100, 100)).backlog);
    assert!(!rig.answer(3000, 100, 100, log(100, 100)).backlog);
    assert_eq!(rig.progress.fetch_size(&rig.config), 1 << 20);
}

#[test]
fn after_an_error_only_a_newer_view_counts() {
    let mut rig = Rig::led();
    let (before, failed, after) = (rig.at(1), rig.at(2), rig.at(3));
    rig.progress.handle_error("gone".into(), failed);
    rig.progress.handle_view(Ok(LEADER), before, after);
    assert_eq!(rig.progress.route(&rig.config, after), None);
    rig.progress.handle_view(Ok(LEADER), after, after);
    assert_eq!(rig.progress.route(&rig.config, after).unwrap().leader, LEADER);
    assert!(!rig.status(3).current);
}

#[test]
fn the_recovery_point_is_the_last_request_whose_watermark_is_stable_here() {
    let mut rig = Rig::led();
    rig.answer(0, 50, 50, log(10, 10));
    rig.answer(1000, 80, 80, log(40, 60));
    assert_eq!(rig.status(1000).complete_at, None);
    rig.answer(2000, 90, 90, log(85, 85));
    assert_eq!(rig.status(2000).complete_at, Some(rig.at(1000)));
}

#[test]
fn one_high_watermark_that_is_far_too_high_does_not_hold_the_recovery_point_for_good() {
    let mut rig = Rig::led();
    rig.answer(0, 50 | 1 << 40, 50, log(50, 50));
    rig.answer(1000, 60, 60, log(60, 60));
    assert_eq!(rig.status(1000).complete_at, Some(rig.at(1000)));
}

#[test]
fn an_answer_that_only_names_a_new_leader_confirms_no_offsets() {
    let mut rig = Rig::led();
    rig.answer(0, 50, 50, log(50, 50));
    rig.progress.handle_leader(Leader { epoch: 5, ..LEADER });
    rig.progress.handle_contact(rig.at(100), rig.at(400), log(50, 50));
    let times = |status: Status| (status.contact_at, status.complete_at);
    assert_eq!(times(rig.status(400)), (Some(rig.at(0)), Some(rig.at(0))));
    rig.answer(500, 60, 60, log(60, 60));
    assert_eq!(times(rig.status(500)), (Some(rig.at(500)), Some(rig.at(500))));
}

#[test]
fn silence_makes_the_source_offset_unknown() {
    let mut rig = Rig::led();
    rig.answer(0, 50, 50, log(50, 50));
    assert!(rig.status(1000).current);
    assert!(!rig.status(6000).current);
}
