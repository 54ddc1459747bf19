//! `metrics.listen`: the metrics, the health checks and the status page.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kmirror_harness::{
    Action, Background, Cluster, HttpAnswer, PATIENCE, Port, Proxy, Release, Scratch, Wire, http,
    run_briefly, wait_for, wait_until,
};

use crate::fixtures::{BINARY, attach, blank_node, node_with, source_with};
use crate::guarded::grant;

const RPO: &str = r#"kmirror_rpo_seconds{mirror="default"}"#;
const LAG: &str = r#"kmirror_lag_offsets{mirror="default"}"#;

#[test]
fn when_the_source_dies_the_recovery_point_grows_ready_fails_and_the_node_stays_well() {
    let mut kafka = Cluster::builder(Release::LATEST).start();
    let source = kafka.client();
    source.create_topic("watched", 2, &[]);
    source.fill("watched", 100, 1000);
    let mut node = blank_node().monitored().mirror(kafka.address(), "watched").start();
    let ready = wait_for("readiness", || node.ask("ready --max-rpo 2s"), |it| it.code == Some(0));
    assert!(ready.stdout.ends_with("Ready to fail over.\n"), "{ready:?}");
    let metrics = node.metrics();
    assert_eq!(metrics[r#"kmirror_partitions{mirror="default",state="MIRRORING"}"#], 2.0);
    assert_eq!(
        (metrics[LAG], metrics[r#"kmirror_lost_offsets_total{mirror="default"}"#]),
        (0.0, 0.0)
    );
    assert!((100e3..110e3).contains(&metrics[r#"kmirror_bytes_total{mirror="default"}"#]));
    assert!(metrics[RPO].is_finite() && metrics["kmirror_disk_free_bytes"] > 0.0);

    kafka.broker_mut(1).kill();
    wait_for("an old copy", || node.metric(RPO), |&age| age > 2.0 && age.is_finite());
    let outcome = node.ask("ready --max-rpo 2s");
    outcome.assert_failure(1, "not ready to fail over");
    assert!(outcome.stdout.contains("old, and 2 s is allowed; watched-"), "{outcome:?}");
    assert_eq!(node.metric(LAG), f64::INFINITY);
    assert_eq!(["/healthz", "/readyz"].map(|path| node.get(path).status), [200, 200]);

    node.kill_and_start();
    assert_eq!(node.metric(RPO), f64::INFINITY);
    node.ask("ready --max-rpo 1h").assert_failure(1, "not ready");
    assert_eq!(["/healthz", "/readyz"].map(|path| node.get(path).status), [200, 200]);

    node.change("failover --mirror default --all");
    let metrics = node.metrics();
    assert_eq!(metrics[r#"kmirror_partitions{mirror="default",state="STOPPED"}"#], 2.0);
    assert_eq!((metrics.get(RPO), metrics.get(LAG)), (None, None));
}

#[test]
fn a_wedged_thread_fails_every_check_until_it_runs_again() {
    let (source, _client) = node_with("wedged", 1);
    let node = blank_node().monitored().set("mirror.stall.timeout.ms", "500").start();
    attach(&node, "east", source.address(), "wedged");
    // A crash point holds the coordinator's whole thread.
    let was_held = node.hold_during("pause --mirror east", 0, || {
        let is_named = |it: &HttpAnswer| it.body.contains("kmirror-coord");
        assert_eq!(wait_for("the stall", || node.get("/healthz"), is_named).status, 503);
        assert_eq!(["/readyz", "/metrics", "/"].map(|path| node.get(path).status), [503; 3]);
        assert!(node.get("/").body.contains("Status unknown"));
    });
    assert!(was_held);
    wait_until("health", || node.get("/healthz").status == 200);
}

#[test]
fn a_node_that_is_still_starting_is_alive_and_not_ready() {
    let scratch = Scratch::create();
    let (port, http_port, nobody) = (Port::reserve(), Port::reserve(), Port::reserve());
    let settings = [
        format!("metrics.listen={}", http_port.address()),
        format!("controller.quorum.bootstrap.servers={}", nobody.address()),
        format!("listeners={}", port.address()),
        "node.id=900".into(),
    ];
    let mut command = Command::new(BINARY);
    command.args(["run", "--listen", "127.0.0.1:0", "--data-dir"]).arg(scratch.path());
    command.args(settings.iter().flat_map(|setting| ["--override", setting]));
    let _joining = Background::start(&mut command);
    wait_until("the port", || TcpStream::connect(http_port.address()).is_ok());
    let status = |path| http(http_port.address(), &format!("GET {path} HTTP/1.0\r\n\r\n")).status;
    assert_eq!(["/healthz", "/readyz", "/metrics"].map(status), [200, 503, 503]);
}

#[test]
fn clients_that_are_silent_or_wrong_hold_up_nobody() {
    let node = blank_node().monitored().start();
    let address = node.http_address();
    let mut silent: Vec<_> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    silent.last().unwrap().write_all(b"GET /metrics HT").unwrap();
    assert_eq!(node.get("/metrics").status, 200);
    silent[0].set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "the oldest has made room");

    let long = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(70_000));
    let requests = [
        ("HEAD /healthz HTTP/1.1\r\nHost: localhost:1\r\n\r\n", 200),
        ("GET /healthz?x HTTP/1.1\r\nHost: [::1]\r\n\r\n", 200),
        ("GET / HTTP/1.1\r\nHost: rebound.test\r\n\r\n", 403),
        ("GET /other HTTP/1.1\r\n\r\n", 404),
        ("POST / HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n", 405),
        ("\0\0\0\x10 not HTTP\r\n\r\n", 400),
        (&long, 431),
    ];
    for (request, status) in requests {
        assert_eq!(http(&address, request).status, status, "{request:.60?}");
    }
}

#[test]
fn an_address_beyond_loopback_or_in_use_is_refused() {
    let (taken, scratch) = (blank_node().start(), Scratch::create());
    let refusals = [
        ("0.0.0.0:0", "mirror.network.trusted=true"),
        (taken.address(), "cannot listen on"),
        ("9404", "metrics.listen"),
    ];
    for (address, reason) in refusals {
        let mut command = Command::new(BINARY);
        command.args(["run", "--listen", "127.0.0.1:0", "--data-dir"]).arg(scratch.path());
        command.args(["--override", &format!("metrics.listen={address}")]);
        run_briefly(&mut command).assert_failure(1, reason);
    }
}

#[test]
fn every_metric_that_the_rules_the_dashboard_and_the_manual_name_is_exported() {
    let (source, _client) = node_with("named", 1);
    let node = blank_node().monitored().start();
    attach(&node, "east", source.address(), "named");
    let exported = node.get("/metrics").body;
    let dashboard = include_str!("../tools/monitoring/dashboard.json");
    serde_json::from_str::<serde_json::Value>(dashboard).unwrap();
    let manual = include_str!("../docs/monitoring.md");
    let names = |text: &'_ str| -> Vec<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        words.filter(|word| word.starts_with("kmirror_")).map(String::from).collect()
    };
    for text in [include_str!("../tools/monitoring/alerts.yml"), dashboard, manual] {
        assert!(names(text).len() > 5);
        for name in names(text) {
            assert!(exported.contains(&format!("# TYPE {name} ")), "{name} is not exported");
        }
    }
    for name in names(&exported) {
        assert!(names(manual).contains(&name), "{name} is not in the manual");
    }
}

#[test]
fn a_browser_shows_markup_in_names_and_errors_as_text() {
    let (group, user) = ("<img src=x onerror=alert(1)>", "</li><script>alert(2)</script>");
    let (kafka, source) = source_with("marked-up", 2);
    source.fill("marked-up", 10, 10);
    source.commit(group, "marked-up", 1);
    let proxy = Proxy::start(&kafka);
    proxy.intercept(|response| {
        if response.api_key == ApiKey::OffsetFetch as i16 {
            // The one group's error code, which only two empty lists of tags follow.
            let at = response.bytes.len() - 3;
            response.bytes[at] = ResponseError::GroupAuthorizationFailed.code() as u8;
        }
        Action::Forward
    });
    let node = blank_node().monitored().mirror(proxy.address(), "marked-up");
    let node = node.set_mirror("mirror.groups.include", "<img.*").start();
    grant(&mut Wire::connect(node.address()), user, &["ALLOW READ TOPIC marked-up"]);
    let page = wait_for("the error", || node.get("/"), |page| page.body.contains("onerror"));
    assert!(page.head.contains("content-security-policy: default-src 'none';"), "{}", page.head);

    let screenshot = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("status-page.png");
    let document = node.browse(&screenshot);
    let shown = [
        "<h1>Not ready to fail over</h1>",
        "GROUP_AUTHORIZATION_FAILED for the group \"&lt;img src=x onerror=alert(1)&gt;\"",
        "&lt;/li&gt;&lt;script&gt;alert(2)&lt;/script&gt;",
        "<td>marked-up</td>",
    ];
    shown.iter().for_each(|text| assert!(document.contains(text), "{text} in {document}"));
    assert!(!document.contains("<img") && !document.contains("<script"), "{document}");
}
