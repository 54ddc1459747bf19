//! Nodes and clients inside a program: plain or async, and with nothing done to the process.

use std::fs;
use std::process::Command;
use std::time::Duration;

use kmirror_engine::PartitionState::{Failed, Mirroring, Paused, Stopped, Unknown};
use kmirror_engine::admin::{
    AlterMirror, DeleteMirror, ListMirrors, PauseMirror, Promotion, RemoveTopicsFromMirror,
    TakeSnapshot,
};
use kmirror_engine::clone::CloneTarget;
use kmirror_engine::{
    AdminClient, CallError, Node, Properties, ReadError, StateChange, StateWatcher, Wait, check,
    export,
};
use kmirror_harness::{Authority, Port, Scratch, run_briefly, wait_for};

use super::{Host, MIRROR, add, attach, call, config, create, done, failover, values_until};

const ALONE: &str = "KMIRROR_TEST_ALONE";

fn next(states: &mut StateWatcher) -> StateChange {
    done(states.changed()).unwrap()
}

#[test]
fn a_watcher_is_told_each_state_and_a_stop_ends_every_handle() {
    let (source, home) = (Host::with_orders(&["a"]), Scratch::create());
    let node = Node::start(config(&home, &[]).without_listeners(), None).unwrap();
    assert_eq!(node.address(), None);
    attach(&node, source.listener(), "orders");

    let mut states = node.watch_states();
    let first = next(&mut states);
    assert_eq!((&*first.mirror, &*first.topic, first.partition), (MIRROR, "orders", 0));
    assert_eq!(first.state, Mirroring);
    for (paused, state) in [(true, Paused), (false, Mirroring)] {
        call(&node, &PauseMirror { mirror: MIRROR.into(), paused, ..Default::default() });
        assert_eq!(next(&mut states).state, state);
    }

    // The mirror is pointed at another cluster.
    let mut reader = node.reader("orders", 0).unwrap();
    values_until(&mut reader, 1);
    let other = Host::with_orders(&["b"]);
    let set = Properties::from_iter([("bootstrap.servers", other.listener().to_string())]);
    let alter = AlterMirror { mirror: Some(MIRROR.into()), set, ..Default::default() };
    call(&node, &alter);
    let failed = next(&mut states);
    assert!(failed.state == Failed && failed.failure.unwrap().contains("cluster"));

    call(&node, &failover());
    assert_eq!(next(&mut states).state, Stopped);
    call(&node, &DeleteMirror { mirror: MIRROR.into(), dry_run: false });
    assert_eq!(next(&mut states).state, Unknown);

    let admin = node.admin();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| done(reader.read()).unwrap_err());
        let watching = scope.spawn(|| done(states.changed()));
        node.stop().unwrap();
        assert_eq!((waiting.join().unwrap(), watching.join().unwrap()), (ReadError::Stopped, None));
    });
    assert_eq!(done(admin.call(&ListMirrors {})), Err(CallError::Stopped));
    // None of them keeps the directory.
    Node::start(config(&home, &[]), None).unwrap();
}

#[test]
fn a_remote_client_makes_calls_side_by_side_and_outlives_a_restart() {
    let (source, port) = (Host::with_orders(&["a"]), Port::reserve());
    let settings = [("listeners", port.address())];
    let Host { node, home } = Host::start(&settings);
    attach(&node, source.listener(), "orders");
    let remote = done(AdminClient::connect(&port.address().parse().unwrap())).unwrap();

    let promote = Some(Promotion { quiet_period_ms: 600_000, timeout_ms: 1_200_000 });
    let promote = RemoveTopicsFromMirror { promote, ..failover() };
    for admin in [&remote, &node.admin()] {
        let mut promoting = Box::pin(admin.call(&promote));
        assert!(promoting.as_mut().wait_timeout(Duration::from_millis(20)).is_none());
        assert_eq!(done(admin.call(&ListMirrors {})).unwrap()[0].mirror, MIRROR);
        drop(promoting);
        let refusal = done(admin.call(&DeleteMirror::default()));
        assert!(matches!(refusal, Err(CallError::Refused(_))), "{refusal:?}");
    }

    node.stop().unwrap();
    let _node = Node::start(config(&home, &settings), None).unwrap();
    assert_eq!(done(remote.call(&ListMirrors {})).unwrap().len(), 1);
}

/// Everything that waits, in a task that can move between threads.
async fn use_all(source: Host) {
    let copy = Host::start(&[]);
    let (mut states, mut reader) = (copy.watch_states(), copy.reader("orders", 0).unwrap());
    let address = source.listener().to_string();
    let settings = [("bootstrap.servers", &*address)];
    let steps = check::check(&settings.into_iter().collect(), None).await.unwrap();
    assert!(steps.iter().all(|step| step.verdict != check::Verdict::Failed), "{steps:?}");

    // A task may use up its turn and then block.
    while tokio::task::coop::has_budget_remaining() && tokio::runtime::Handle::try_current().is_ok()
    {
        tokio::task::coop::consume_budget().await;
    }
    create(&copy, &settings);
    let remote = AdminClient::connect(&copy.listener()).await.unwrap();
    remote.call(&add("orders")).await.unwrap();
    assert_eq!(states.changed().await.unwrap().state, Mirroring);
    assert_eq!(reader.read().await.unwrap().offsets(), 0..1);
    let snapshot = remote.call(&TakeSnapshot { with_hidden: false, dry_run: false }).await.unwrap();
    let drill = Scratch::create();
    assert_eq!(CloneTarget::new(drill.path()).unwrap().fill(snapshot).unwrap().partitions, 1);
    copy.admin().call(&failover()).await.unwrap();
    assert_eq!(copy.client().produce("orders", 0, [("key", "b")]).await, Ok(1));

    let Host { node, home } = copy;
    node.stop().unwrap();
    let node = Properties::from_iter([("log.dirs", home.path().to_str().unwrap())]);
    export::export(&export::Options { node, ..Default::default() }).unwrap();
}

#[test]
fn the_same_calls_work_without_a_runtime_and_inside_one() {
    done(use_all(Host::with_orders(&["a"])));
    // It has neither timers nor sockets.
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(runtime.spawn(use_all(Host::with_orders(&["a"])))).unwrap();
}

/// What a library could change of the process, or of its caller's thread.
fn process_state() -> Vec<String> {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let keys = ["Umask:", "SigBlk:", "SigIgn:", "SigCgt:", "Cpus_allowed:", "Threads:"];
    let lines = status.lines().filter(|line| keys.iter().any(|key| line.starts_with(key)));
    let others = [
        fs::read_to_string("/proc/self/limits").unwrap(),
        format!("{:?} {:?}", std::env::current_dir(), std::env::vars_os()),
        format!("a logger: {}", tracing::dispatcher::has_been_set()),
        format!("a TLS provider: {}", rustls::crypto::CryptoProvider::get_default().is_some()),
    ];
    lines.map(String::from).chain(others).collect()
}

/// The test runs itself again, to have a process of its own.
#[test]
fn two_nodes_leave_the_process_as_it_was() {
    let Ok(authority) = std::env::var(ALONE) else {
        let ca = Authority::create();
        ca.issue_to("node", "/CN=node");
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["leave_the_process_as_it_was", "--nocapture"]).env(ALONE, ca.path(""));
        let outcome = run_briefly(&mut again);
        assert_eq!(outcome.stderr, "");
        return assert!(outcome.success().contains("1 passed"));
    };
    let [identity, trusted] = ["node.pem", "ca.crt"].map(|file| format!("{authority}/{file}"));
    let home = Scratch::create();
    // Tokio's own pair of sockets for signals, which the first runtime with sockets makes.
    drop(tokio::runtime::Builder::new_current_thread().enable_all().build());
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = (process_state(), descriptors());
    {
        let port = Port::reserve();
        let listeners = format!("127.0.0.1:0,SSL://{}", port.address());
        let source =
            Host::start(&[("listeners", &listeners), ("ssl.keystore.location", &identity)]);
        done(source.client().create_topic("orders", 1)).unwrap();
        source.write(&["a"]);
        let copy = Node::start(config(&home, &[]).without_listeners(), None).unwrap();
        let tls = [("security.protocol", "SSL"), ("ssl.truststore.location", &trusted)];
        create(&copy, &[&tls[..], &[("bootstrap.servers", port.address())]].concat());
        call(&copy, &add("orders"));
        assert_eq!(values_until(&mut copy.reader("orders", 0).unwrap(), 1), ["a"]);
    }
    // Idle threads of a pool end by themselves, a moment after their node.
    wait_for("the threads to end", || (process_state(), descriptors()), |now| *now == before);
}
