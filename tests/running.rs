//! A node as a service: what it tells systemd, its log, the kernel's limits, and its manual pages.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use kmirror_harness::{PATIENCE, Port, Scratch, run_briefly, wait_for};
use serde_json::Value;

use crate::checks::write_once;
use crate::fixtures::{BINARY, blank_node};

#[test]
fn systemd_hears_that_the_node_is_ready_and_stopping_and_alive_unless_it_is_wedged() {
    let (scratch, dead) = (Scratch::create(), Port::reserve());
    let path = scratch.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut bytes = [0; 256];
        let len = socket.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).trim_end().to_owned()
    };
    let variable = format!("NOTIFY_SOCKET={}", path.display());
    let settings = blank_node().launcher(&["env", &variable, "WATCHDOG_USEC=800000"]);
    let settings = settings.set("mirror.stall.timeout.ms", "2000");
    let mut node = settings.mirror(dead.address(), "orders").prepare();
    node.spawn();
    assert_eq!(next(), "READY=1");
    assert_eq!(node.list().len(), 1);
    assert_eq!([next(), next(), next()], ["WATCHDOG=1"; 3]);

    // The coordinator's thread stands still at its first durable step.
    assert!(node.hold_during("alter --set mirror.replication.throttled.rate=1", 0, || {
        let complaints = || node.log().matches("systemd restarts the node").count();
        let drain = || {
            let before = complaints();
            socket.set_nonblocking(true).unwrap();
            let sent = std::iter::from_fn(|| socket.recv(&mut [0; 256]).ok()).count();
            socket.set_nonblocking(false).unwrap();
            (before, sent)
        };
        wait_for("the stall to be noticed", drain, |&(before, _)| before > 0);
        let seen = complaints();
        wait_for("two more rounds", complaints, |&count| count >= seen + 2);
        assert_eq!(drain().1, 0);
    }));
    assert_eq!(next(), "WATCHDOG=1");
    std::thread::scope(|scope| {
        scope.spawn(|| node.stop());
        assert_eq!(
            std::iter::repeat_with(next).find(|it| it != "WATCHDOG=1").unwrap(),
            "STOPPING=1"
        );
    });
}

#[test]
fn the_log_has_one_line_for_each_event_from_its_level_up_and_json_to_the_end() {
    let (dead, forged) = (Port::reserve(), r"/odd\nERROR forged\u001b[2J");
    let mut node = (blank_node().mirror(dead.address(), "orders"))
        .set_mirror("security.protocol", "SSL")
        .set_mirror("ssl.truststore.location", forged)
        .start();
    node.wait_for_log(r"/odd\nERROR forged\u{1b}[2J");
    let text = node.log();
    assert!(text.lines().all(|line| line.starts_with("20")), "{text}");

    let node = blank_node().prepare();
    let mut command = Command::new(BINARY);
    command.args(["run", "--log-format", "json", "--override", "no.such.key=1"]);
    command.args(["--listen", "0.0.0.0:0", "--data-dir"]).arg(node.data_dir());
    let mut levels = |options: &[&str]| {
        let outcome = run_briefly(command.args(options));
        outcome.assert_failure(1, "loopback");
        let events =
            outcome.stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let mut levels: Vec<_> = events.map(|event| event["level"].clone()).collect();
        levels.dedup();
        levels
    };
    assert_eq!(levels(&[]), ["WARN", "ERROR"]);
    assert_eq!(levels(&["--log-level", "error"]), ["ERROR"]);
}

#[test]
fn a_limit_on_files_is_named_only_if_clients_could_use_it_up() {
    let log = |connections| {
        let limited = blank_node().launcher(&["prlimit", "--nofile=100:1024"]);
        limited.set("max.connections", connections).start().log()
    };
    assert!(log("4096").contains("the limit on open files is 1024"));
    assert!(!log("300").contains("open files"));
}

#[test]
fn a_limit_on_maps_is_named_once_the_partitions_come_near_it() {
    // Only this node's own namespace sees the number.
    let script = "echo 5020 >maps && mount --bind maps /proc/sys/vm/max_map_count && exec \"$@\"";
    let launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"];
    let mut node = blank_node().launcher(&launcher).start();
    node.client().create_topic("few", 10, &[]);
    assert!(!node.log().contains("max_map_count"));
    node.client().create_topic("more", 10, &[]);
    node.wait_for_log("sysctl -w vm.max_map_count=");
    node.kill_and_start();
    assert!(node.log().contains("vm.max_map_count is 5020"));
}

#[test]
fn a_node_runs_with_too_little_locked_memory_for_all_its_rings() {
    // Not every kernel counts rings, so strace refuses the third.
    let launcher = "prlimit --memlock=655360 strace --daemonize --output=/dev/null \
                    --trace=io_uring_setup --inject=io_uring_setup:error=ENOMEM:when=3+";
    let limited = blank_node().launcher(&Vec::from_iter(launcher.split(' ')));
    let node = limited.set("mirror.shards", "4").start();
    node.client().create_topic("orders", 1, &[]);
    assert_eq!(write_once(&node, "orders", "served"), Ok(0));
    let log = node.log();
    for part in ["4 shards lock 1280 KiB", "may lock 640 KiB", "LimitMEMLOCK", "4 shards on epoll"]
    {
        assert!(log.contains(part), "{log}");
    }
}

#[test]
fn every_command_has_its_manual_page_and_completions() {
    let kmirror = |line: &str| run_briefly(Command::new(BINARY).args(line.split(' '))).success();
    let scratch = Scratch::create();
    kmirror(&format!("man-pages --to {}", scratch.path().display()));
    let scripts = ["bash", "zsh", "fish"].map(|shell| kmirror(&format!("completions {shell}")));
    let help = kmirror("--help");
    let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"clone"));
    for name in names.into_iter().filter(|&name| name != "help") {
        assert!(scratch.path().join(format!("kmirror-{name}.1")).exists(), "{name}");
        assert!(scripts.iter().all(|script| script.contains(name)), "{name}");
    }
    let page = fs::read_to_string(scratch.path().join("kmirror-clone.1")).unwrap();
    assert!(page.contains("undelete"));
}
