//! The classic group protocol on a node, and the offsets that it stores.

use kmirror_harness::{
    Client, Member, MemberState, Node, files_with_extension, kcat_consume, wait_for,
};

use crate::checks::stock_dump_log;
use crate::fixtures::{node_with, numbered, positions};

const PARTITIONS: i32 = 6;
const RANGE: &str = "org.apache.kafka.clients.consumer.RangeAssignor";
const COOPERATIVE: &str = "org.apache.kafka.clients.consumer.CooperativeStickyAssignor";
/// Longer than any wait, so that a test cannot pass by a session running out.
const LONG_SESSION: (&str, &str) = ("session.timeout.ms", "300000");

fn node_with_orders() -> (Node, Client) {
    let (node, client) = node_with("orders", PARTITIONS as usize);
    write_one_each(&client);
    (node, client)
}

fn write_one_each(client: &Client) {
    client.fill("orders", PARTITIONS as u64, 10);
}

fn join_with(client: &Client, assignor: &str) -> Member {
    client.join("shop", "orders", &[("partition.assignment.strategy", assignor), LONG_SESSION])
}

/// Waits until `members` are in one generation and have equal shares of all partitions.
#[track_caller]
fn settle(members: &[&Member]) -> Vec<MemberState> {
    let states = || members.iter().map(|member| member.state()).collect::<Vec<_>>();
    wait_for("the group to settle", states, |states| {
        let mut all: Vec<_> = states.iter().flat_map(|state| state.assigned.clone()).collect();
        all.sort_unstable();
        let share = all.len() / states.len();
        let is_even = states
            .iter()
            .all(|state| state.assigned.len() == share && state.generation == states[0].generation);
        is_even && all.into_iter().eq(0..PARTITIONS)
    })
}

/// Grows a group to three and shrinks it to two. Returns what the first gave up on the way to three.
fn grow_and_shrink(assignor: &str) -> Vec<i32> {
    let (_node, client) = node_with_orders();
    let first = join_with(&client, assignor);
    assert_eq!(first.receive(6), positions(0..PARTITIONS, 0..1));
    first.commit();
    let second = join_with(&client, assignor);
    settle(&[&first, &second]);
    let third = join_with(&client, assignor);
    let revoked = settle(&[&first, &second, &third]).swap_remove(0).revoked;

    // The first is the group's leader.
    first.close();
    let states = settle(&[&second, &third]);
    write_one_each(&client);
    for (member, state) in [second, third].iter().zip(states) {
        assert_eq!(member.receive(3), positions(state.assigned, 1..2));
    }
    revoked
}

#[test]
fn eager_members_share_the_partitions_as_they_come_and_go() {
    assert_eq!(grow_and_shrink(RANGE).len(), 6 + 3);
}

#[test]
fn cooperative_members_give_up_only_the_partitions_that_move() {
    assert_eq!(grow_and_shrink(COOPERATIVE).len(), 3 + 1);
}

#[test]
fn the_partitions_of_a_member_that_dies_go_to_the_survivor() {
    let (_node, client) = node_with_orders();
    let survivor = join_with(&client, RANGE);
    survivor.receive(6);
    survivor.commit();
    let doomed = client.join("shop", "orders", &[("session.timeout.ms", "2000")]);
    settle(&[&survivor, &doomed]);

    drop(doomed);
    write_one_each(&client);
    settle(&[&survivor]);
    let lacks_none = |state: &MemberState| {
        positions(0..PARTITIONS, 1..2).iter().all(|record| state.received.contains(record))
    };
    wait_for("the new records", || survivor.state(), lacks_none);
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_its_duplicate_is_fenced() {
    let (_node, client) = node_with_orders();
    let join = |name| client.join("shop", "orders", &[("group.instance.id", name), LONG_SESSION]);
    let leader = join("leader");
    settle(&[&leader]);
    let follower = join("follower");
    let before = settle(&[&leader, &follower]);
    let assert_undisturbed = |members: &[&Member]| {
        for (now, before) in settle(members).iter().zip(&before) {
            assert_eq!((now.generation, &now.assigned), (before.generation, &before.assigned));
        }
    };

    follower.close();
    let follower = join("follower");
    assert_undisturbed(&[&leader, &follower]);
    leader.close();
    let leader = join("leader");
    assert_undisturbed(&[&leader, &follower]);

    let duplicate = join("follower");
    let error = follower.wait_for_error();
    assert!(error.contains("FencedInstanceIdException"), "{error}");
    assert_undisturbed(&[&leader, &duplicate]);
    duplicate.commit();
}

#[test]
fn a_member_with_no_assignor_in_common_is_refused_and_harms_nobody() {
    let (_node, client) = node_with_orders();
    let member = join_with(&client, RANGE);
    let generation = settle(&[&member])[0].generation;
    let error = join_with(&client, COOPERATIVE).wait_for_error();
    assert!(error.contains("InconsistentGroupProtocolException"), "{error}");
    member.commit();
    assert_eq!(member.state().generation, generation);
}

#[test]
fn a_commit_from_outside_is_refused_while_the_group_has_members() {
    let (_node, client) = node_with_orders();
    let member = join_with(&client, RANGE);
    member.receive(6);
    member.commit();
    let error = client.try_commit(&["shop"], "orders", 0, "").unwrap_err();
    assert!(error.contains("UnknownMemberIdException"), "{error}");
    assert_eq!(client.committed("shop", "orders"), Some(1));
    member.close();
    client.commit("shop", "orders", 0);
}

#[test]
fn kcat_and_java_take_turns_in_one_group() {
    let (node, client) = node_with_orders();
    for (round, assignor) in [(0, "range"), (2, "cooperative-sticky")] {
        let strategy = [("partition.assignment.strategy", assignor)];
        let received = kcat_consume(node.address(), "shop", "orders", &strategy);
        assert_eq!(received, positions(0..PARTITIONS, round..round + 1));
        write_one_each(&client);

        let member = join_with(&client, RANGE);
        assert_eq!(member.receive(6), positions(0..PARTITIONS, round + 1..round + 2));
        member.commit();
        member.close();
        write_one_each(&client);
    }
}

#[test]
fn an_acknowledged_commit_survives_sigkill() {
    let (mut node, client) = node_with("orders", 1);
    for offset in [7, 3, 9] {
        client.try_commit(&["one", "two"], "orders", offset, "bookmark").unwrap();
        node.kill_and_start();
        for group in ["one", "two"] {
            let commit = client.last_commit(group, "orders", 0).unwrap();
            assert_eq!((commit.offset, &*commit.metadata), (offset, "bookmark"));
        }
    }
}

#[test]
fn a_running_member_carries_on_after_the_node_is_killed() {
    let (mut node, client) = node_with_orders();
    let member = join_with(&client, RANGE);
    member.receive(6);
    member.commit();
    node.kill_and_start();
    let newcomer = join_with(&client, RANGE);
    let states = settle(&[&member, &newcomer]);
    write_one_each(&client);
    assert_eq!(newcomer.receive(3), positions(states[1].assigned.clone(), 1..2));
    let old = positions(0..PARTITIONS, 0..1);
    let new: Vec<_> = member.receive(9).into_iter().filter(|at| !old.contains(at)).collect();
    assert_eq!(new, positions(states[0].assigned.clone(), 1..2));
}

#[test]
fn a_topic_made_anew_does_not_inherit_the_commits_of_the_old_one() {
    let (mut node, client) = node_with("orders", 1);
    client.producer(&[]).send("orders", 0, numbered(5));
    client.commit("shop", "orders", 5);
    client.delete_topic("orders");
    client.create_topic("orders", 1, &[]);
    assert_eq!(client.committed("shop", "orders"), None);
    node.kill_and_start();
    assert_eq!(client.committed("shop", "orders"), None);
}

#[test]
fn stock_dump_log_decodes_the_stored_offsets() {
    let (mut node, client) = node_with("orders", 1);
    client.try_commit(&["shop"], "orders", 4711, "bookmark").unwrap();
    node.stop();
    let files = files_with_extension(&node.partition_dir("__consumer_offsets", 0), "log");
    let dump = stock_dump_log(&files, &["--offsets-decoder"]);
    let key = r#""group":"shop","topic":"orders","partition":0"#;
    for text in [key, r#""offset":4711"#, r#""metadata":"bookmark""#] {
        assert!(dump.contains(text), "{text} is not in {dump}");
    }
}

#[test]
fn a_consumer_of_the_new_protocol_is_told_to_use_the_classic_one() {
    let (_node, client) = node_with("orders", 1);
    let config = [("group.protocol", "consumer"), ("heartbeat.interval.ms", "")];
    let error = client.join("shop", "orders", &config).wait_for_error();
    assert!(error.contains("group.protocol=classic"), "{error}");
}
