//! A whole node that loses its power in each of the things that an operator or a client has it do.
//!
//! Afterwards it must start, and look to its clients as it did before that act or as it did after it.

mod site;

use fastrand::Rng;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest, GroupId, OffsetCommitRequest,
    TopicName,
};
use kmirror_engine::admin::{AddTopicsToMirror, CreateMirror, RemoveTopicsFromMirror};
use kmirror_engine::{PartitionState, StartFrom};
use kmirror_harness::wait_for;
use kmirror_io::power::{self, Disk, Snapshot};
use site::{GROUP, MARKER, Site, USER, View};

use crate::fixtures::{source_with, write_unfinished};
use crate::guarded::{grant, revoke};

const MIRRORED: &str = "power-loss";
const OWN: &str = "own";
const RIGHT: &str = "ALLOW READ TOPIC own";
/// What a recovered node is asked to write to the mirror topic.
const PROBE: &str = "probe";
/// The power is lost before one sync in so many.
const SAMPLING_PERIOD: u32 = 6;

#[derive(Clone, Copy, Debug)]
enum Act {
    CreateMirror,
    /// After a failover, this cuts what has been written since.
    Add,
    Failover,
    CreateTopic,
    Write(&'static str, &'static str),
    Commit(&'static str, i64),
    DeleteRecords,
    DeleteTopic,
    Grant,
    Revoke,
    AddUser,
    RemoveUser,
}

const STORY: [Act; 20] = [
    Act::CreateTopic,
    Act::Write(OWN, "first"),
    Act::Write(OWN, "second"),
    Act::Commit(OWN, 1),
    Act::Grant,
    Act::AddUser,
    Act::CreateMirror,
    Act::Add,
    Act::Commit(MIRRORED, 9),
    Act::Failover,
    Act::Write(MIRRORED, "after failover"),
    Act::Commit(MIRRORED, 9),
    Act::DeleteRecords,
    Act::Revoke,
    Act::RemoveUser,
    Act::Add,
    Act::DeleteTopic,
    Act::CreateTopic,
    Act::Failover,
    Act::Write(MIRRORED, "last"),
];

/// Returns once the node has acknowledged `act`.
fn carry_out(act: Act, site: &mut Site, source: &str) {
    let (mirror, own) = ("default".to_owned(), TopicName(OWN.into()));
    match act {
        Act::CreateMirror => {
            let config = [("bootstrap.servers", source), ("isolation.level", "read_uncommitted")];
            site.call(&CreateMirror {
                mirror,
                config: config.into_iter().collect(),
                dry_run: false,
            });
        }
        Act::Add => {
            let (topics, from) = (MIRRORED.parse().unwrap(), StartFrom::Earliest);
            let (exclude, truncate, dry_run) = (None, true, false);
            site.call(&AddTopicsToMirror { mirror, topics, exclude, from, truncate, dry_run });
        }
        Act::Failover => {
            let report = site.call(&RemoveTopicsFromMirror { mirror, ..Default::default() });
            assert_eq!(report.partitions[0].last_mirrored_offset, Some(7));
        }
        Act::CreateTopic => {
            let topic = CreatableTopic::default().with_name(own).with_num_partitions(1);
            let topics = vec![topic.with_replication_factor(1)];
            site.wire.call(7, &CreateTopicsRequest::default().with_topics(topics));
        }
        // Each takes a segment of its own.
        Act::Write(topic, value) => _ = site.write(topic, &format!("{value:700}")),
        Act::Commit(topic, offset) => {
            let place = OffsetCommitRequestPartition::default().with_committed_offset(offset);
            let topic = OffsetCommitRequestTopic::default().with_name(TopicName(topic.into()));
            let request = OffsetCommitRequest::default().with_group_id(GroupId(GROUP.into()));
            site.wire.call(8, &request.with_topics(vec![topic.with_partitions(vec![place])]));
        }
        Act::DeleteRecords => {
            let below = vec![DeleteRecordsPartition::default().with_offset(1)];
            let topic = DeleteRecordsTopic::default().with_name(own).with_partitions(below);
            site.wire.call(2, &DeleteRecordsRequest::default().with_topics(vec![topic]));
        }
        Act::DeleteTopic => {
            site.wire.call(5, &DeleteTopicsRequest::default().with_topic_names(vec![own]));
        }
        Act::Grant => grant(&mut site.wire, USER, &[RIGHT]),
        Act::Revoke => revoke(&mut site.wire, USER, RIGHT),
        Act::AddUser => _ = site.users.add(USER, &"password".into()).unwrap(),
        Act::RemoveUser => site.users.remove(USER).unwrap(),
    }
}

/// The view once no cutover is under way, and a topic that is mirrored has all of its source.
fn settled_view(site: &mut Site) -> View {
    let is_settled = |view: &View| match view.mirrors[..] {
        [(PartitionState::Mirroring, _)] => view.topics.get(MIRRORED).map(Vec::len) >= Some(9),
        [(PartitionState::Preparing | PartitionState::Stopping, _)] => false,
        _ => true,
    };
    wait_for("the node to settle", || site.view(), is_settled)
}

/// What may be found after a restart.
#[derive(Clone)]
struct Promise {
    views: Vec<View>,
    /// No ID up to this one may be handed out again.
    producer_id: i64,
}

/// Starts a node, and asserts that it has kept `promise`. Returns what it has promised by then.
fn recover(disk: Disk, promise: &Promise) -> (Site, Promise) {
    let mut site = Site::start(disk);
    let written = site.write(MIRRORED, PROBE);
    let view = settled_view(&mut site);
    let mut unprobed = view.clone();
    if let Some(offset) = written {
        assert_eq!(view.mirrors[0].0, PartitionState::Stopped, "it took a write");
        let last = unprobed.topics.get_mut(MIRRORED).unwrap().pop();
        assert_eq!(last, Some((offset, PROBE.to_owned())));
    }
    assert!(promise.views.contains(&unprobed), "{unprobed:?}\nis none of\n{:?}", promise.views);
    let producer_id = site.wire.new_producer_id();
    assert!(producer_id > promise.producer_id, "a producer ID is handed out twice");
    (site, Promise { views: vec![view], producer_id })
}

/// Restarts after a kill or a power loss, and loses the power again during recovery and after it.
fn fail_twice(at: &Snapshot, promise: &Promise, rng: &mut Rng) {
    let disk = Disk::mount(&if rng.bool() { at.clone() } else { at.after_power_loss(rng) });
    disk.sample(1, rng.fork());
    let (site, later) = recover(disk, promise);
    let (during, after) = (rng.choice(site.disk.take_samples()), site.disk.snapshot());
    drop(site);
    recover(Disk::mount(&after.only_synced()), &later);
    let either = Promise { views: [&promise.views[..], &later.views].concat(), ..*promise };
    recover(Disk::mount(&during.expect("a start syncs").after_power_loss(rng)), &either);
}

/// Returns how many restarts it has checked.
fn fail_in_some(moments: &[Snapshot], promise: &Promise, rng: &mut Rng) -> usize {
    let chosen: Vec<_> = moments.iter().filter(|_| rng.u32(..SAMPLING_PERIOD) == 0).collect();
    chosen.iter().for_each(|at| fail_twice(at, promise, rng));
    3 * chosen.len()
}

/// Returns how many restarts it has checked.
fn play(source: &str, mut rng: Rng) -> usize {
    let disk = Disk::mount(&Snapshot::default());
    disk.sample(1, rng.fork());
    let empty = Promise { views: vec![View::default()], producer_id: -1 };
    let (mut site, mut before) = recover(disk, &empty);
    let mut restarts = fail_in_some(&site.disk.take_samples(), &empty, &mut rng);
    for act in STORY {
        eprintln!("{act:?}");
        carry_out(act, &mut site, source);
        let acknowledged = site.disk.snapshot();
        let after = Promise { views: vec![settled_view(&mut site)], ..before };
        assert_ne!(before.views, after.views, "it has had no effect");
        recover(Disk::mount(&acknowledged.only_synced()), &after);

        let either = Promise { views: [&before.views[..], &after.views].concat(), ..before };
        let moments = site.disk.take_samples();
        restarts += 1 + fail_in_some(&moments, &either, &mut rng);
        // What a failover goes on without is lost for good, so none of its syncs is left to chance.
        for at in moments.iter().filter(|_| matches!(act, Act::Failover)) {
            recover(Disk::mount(&at.only_synced()), &either);
            restarts += 1;
        }
        before = after;
    }
    let view = before.views.remove(0);
    let ending = [(7, MARKER.to_owned()), (8, "last".to_owned())];
    assert_eq!((&view.topics[MIRRORED][7..], view.commits[MIRRORED]), (&ending[..], 7));
    assert_eq!(view.saved, ["just begun", "after failover"]);
    restarts
}

#[test]
fn what_a_node_has_acknowledged_survives_a_power_loss_and_a_second_one_in_recovery() {
    let (kafka, source) = source_with(MIRRORED, 1);
    let _open = write_unfinished(&source, MIRRORED);
    let restarts = power::seeds(1).map(|seed| {
        eprintln!("KMIRROR_POWER_SEEDS={seed}..{}", seed + 1);
        play(kafka.address(), Rng::with_seed(seed))
    });
    println!("checked {} restarts", restarts.sum::<usize>());
}
