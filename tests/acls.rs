//! ACLs: the same answers as Kafka's, `kafka-acls`, and their sync from a source.

use std::sync::LazyLock;

use kafka_protocol::messages::{
    ApiKey, CreateAclsRequest, DeleteTopicsRequest, FindCoordinatorRequest, TopicName,
};
use kmirror_harness::{
    Action, Client, Cluster, Node, Outcome, Port, Proxy, Release, Tool, Wire, assert_mirrored,
    read_batches, run_briefly, wait_for,
};

use crate::checks::wait_for_acl_sync;
use crate::fixtures::{attach, blank_node, node_with, small_copy, source_with};
use crate::guarded::{acl, acls_of, add_user, grant, guarded_node, jaas, log_in, password};
use crate::probes::{self, TOPIC};

/// Each row is the ACLs of the user `uROW`, and how many of the requests they let through.
const TABLE: [(&[&str], usize); 20] = [
    (&[], 2),
    (&["ALLOW READ TOPIC probed"], 7),
    (&["ALLOW WRITE TOPIC prob+"], 10),
    (&["ALLOW DESCRIBE TOPIC *", "ALLOW DESCRIBE GROUP *"], 13),
    (&["ALLOW DELETE TOPIC probed+", "ALLOW DELETE GROUP prob+"], 15),
    (&["ALLOW ALTER TOPIC probed", "ALLOW CREATE TOPIC probed-+"], 7),
    (&["ALLOW ALTER_CONFIGS TOPIC *", "ALLOW CREATE CLUSTER kafka-cluster"], 5),
    (&["ALLOW READ GROUP probers"], 9),
    (&["ALLOW READ GROUP probers", "ALLOW READ TOPIC *", "ALLOW DELETE GROUP *"], 21),
    (&["ALLOW ALL TOPIC *", "DENY WRITE TOPIC pro+", "DENY READ TOPIC probed"], 14),
    (&["ALLOW WRITE TOPIC probed", "DENY ALL TOPIC p+"], 2),
    (
        &["ALLOW READ TOPIC *", "DENY DESCRIBE TOPIC *", "ALLOW ALL GROUP *", "DENY READ GROUP p+"],
        8,
    ),
    (&["ALLOW ALL TOPIC * 127.0.0.1", "ALLOW ALL GROUP * 192.0.2.1"], 16),
    (&["ALLOW ALL TOPIC *", "DENY READ TOPIC * 192.0.2.1", "DENY WRITE TOPIC * 127.0.0.1"], 14),
    (&["ALLOW ALL TOPIC prob", "ALLOW ALL GROUP probed"], 3),
    (&["ALLOW ALL CLUSTER kafka-cluster"], 10),
    (&["ALLOW DESCRIBE CLUSTER kafka-cluster"], 4),
    (&["ALLOW IDEMPOTENT_WRITE CLUSTER kafka-cluster", "ALLOW DESCRIBE TRANSACTIONAL_ID *"], 4),
    (&["ALLOW WRITE TRANSACTIONAL_ID prob+", "ALLOW ALTER CLUSTER kafka-cluster"], 8),
    (
        &[
            "ALLOW ALL TOPIC *",
            "ALLOW ALL GROUP *",
            "ALLOW ALL CLUSTER kafka-cluster",
            "ALLOW ALL TRANSACTIONAL_ID *",
        ],
        34,
    ),
];

const SASL: &str = "SASL_PLAINTEXT";

/// A broker that is set up as [`guarded_node`] is.
static KAFKA: LazyLock<Cluster> = LazyLock::new(|| {
    let users =
        (0..TABLE.len()).map(|row| format!("u{row}")).chain(["writer".into(), "barred".into()]);
    let users: String =
        users.map(|user| format!(r#" user_{user}="{}""#, password(&user))).collect();
    Cluster::builder(Release::LATEST)
        .listener(SASL, SASL)
        .property(
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        )
        .property("super.users", "User:ANONYMOUS")
        .property("sasl.enabled.mechanisms", "PLAIN")
        .property(
            "listener.name.sasl_plaintext.plain.sasl.jaas.config",
            &format!("org.apache.kafka.common.security.plain.PlainLoginModule required{users};"),
        )
        .start()
});

/// A super user's client and the SASL address, of Kafka and of a node.
fn both_sides<'a>(node: &Node, port: &'a Port) -> [(Client, &'a str); 2] {
    [(KAFKA.client(), KAFKA.broker(1).listener(SASL)), (node.client(), port.address())]
}

#[test]
fn every_request_is_allowed_or_denied_as_kafka_does_it() {
    let port = Port::reserve();
    let node = guarded_node(&port).start();
    let sides = both_sides(&node, &port);
    for (client, _) in &sides {
        client.create_topic(TOPIC, 1, &[]);
        let mut admin = Wire::connect(client.address());
        admin.call(3, &FindCoordinatorRequest::default().with_key(probes::GROUP.into()));
        wait_for("the group", || probes::commit(&mut admin), |&code| code == 0);
    }
    let mut counts = Vec::new();
    for (row, (lines, _)) in TABLE.into_iter().enumerate() {
        let user = format!("u{row}");
        add_user(&node, &user);
        let [expected, found] = sides.each_ref().map(|(client, address)| {
            grant(&mut Wire::connect(client.address()), &user, lines);
            probes::refusals(&mut log_in(address, &user))
        });
        let differences: Vec<_> =
            found.iter().zip(&expected).filter(|(one, other)| one != other).collect();
        assert_eq!(differences, [], "the node's answers, then Kafka's, under {lines:?}");
        counts.push(found.values().filter(|refusal| refusal.is_none()).count());
    }
    assert_eq!(counts, TABLE.map(|(_, allowed)| allowed));

    // The probes cannot delete the topic that they need. u3 may see it, and u4 may delete it.
    let delete = DeleteTopicsRequest::default()
        .with_topic_names(vec![TopicName(TOPIC.into())])
        .with_timeout_ms(60_000);
    for (_, address) in sides {
        let code = |user| log_in(address, user).call(5, &delete).responses[0].error_code;
        assert_eq!(["u0", "u3", "u4"].map(code), [29, 29, 0]);
    }
}

/// Runs `kafka-acls` with the arguments in `line`.
fn kafka_acls(address: &str, line: &str) -> String {
    run_briefly(Tool::Acls.command().args(["--bootstrap-server", address]).args(line.split(' ')))
        .success()
}

#[test]
fn kafka_acls_adds_lists_and_removes_and_a_kill_loses_nothing() {
    let mut node = blank_node().start();
    kafka_acls(
        node.address(),
        "--add --allow-principal User:ann --producer --topic a --resource-pattern-type prefixed",
    );
    kafka_acls(
        node.address(),
        "--remove --force --allow-principal User:ann --operation Create --topic a --resource-pattern-type prefixed",
    );
    node.kill_and_start();
    assert_eq!(
        acls_of(&mut Wire::connect(node.address()), "ann"),
        ["ALLOW DESCRIBE TOPIC a+", "ALLOW WRITE TOPIC a+"]
    );
    let listed = kafka_acls(node.address(), "--list --topic abc --resource-pattern-type match");
    assert!(
        listed.contains("principal=User:ann, host=*, operation=WRITE, permissionType=ALLOW"),
        "{listed}"
    );
}

/// Waits until ACLs that the source was asked for after this call have been stored.
#[test]
fn synced_acls_follow_the_source_and_decide_who_writes_after_a_failover() {
    let (kafka, port) = (&*KAFKA, Port::reserve());
    let (source, mut admin) = (kafka.client(), Wire::connect(kafka.address()));
    source.create_topic("synced", 1, &[]);
    grant(
        &mut admin,
        "writer",
        &["ALLOW WRITE TOPIC sync+", "ALLOW READ GROUP g+", "ALLOW ALTER CLUSTER kafka-cluster"],
    );
    grant(&mut admin, "barred", &["ALLOW ALL TOPIC *", "DENY WRITE TOPIC s+"]);
    grant(&mut admin, "leaver", &["ALLOW READ TOPIC synced", "ALLOW WRITE TOPIC synced"]);
    let many: Vec<_> = (0..500).map(|group| format!("ALLOW READ GROUP idle-{group}")).collect();
    grant(&mut admin, "idler", &many.iter().map(String::as_str).collect::<Vec<_>>());

    let mut node = guarded_node(&port)
        .mirror(kafka.address(), "synced")
        .set_mirror("mirror.acl.include", ";;;;User:[a-z]{5}.?")
        .start();
    let here = |node: &Node, user| acls_of(&mut Wire::connect(node.address()), user);
    wait_for_acl_sync(&node);
    assert_eq!(here(&node, "writer"), ["ALLOW READ GROUP g+", "ALLOW WRITE TOPIC synced"]);
    assert_eq!(here(&node, "barred"), ["ALLOW ALL TOPIC synced", "DENY WRITE TOPIC s+"]);
    assert_eq!(here(&node, "idler").len(), 500);

    // A client of the node wants one of the two as well, so only the other goes.
    let wish =
        CreateAclsRequest::default().with_creations(vec![acl("leaver", "ALLOW READ TOPIC synced")]);
    Wire::connect(node.address()).call(3, &wish);
    kafka_acls(
        kafka.address(),
        "--remove --force --allow-principal User:leaver --operation Read --operation Write --topic synced",
    );
    wait_for("the deletion", || here(&node, "leaver"), |acls| acls == &["ALLOW READ TOPIC synced"]);

    node.change("failover --mirror default --all");
    node.kill_and_start();
    for (user, may_write) in [("writer", true), ("barred", false)] {
        add_user(&node, user);
        for (client, address) in both_sides(&node, &port) {
            let sent = client
                .producer(&[
                    ("bootstrap.servers", address),
                    ("security.protocol", "SASL_PLAINTEXT"),
                    ("sasl.mechanism", "PLAIN"),
                    ("sasl.jaas.config", &jaas("PLAIN", user, &password(user))),
                ])
                .try_send("synced", 0, ["record"]);
            assert_eq!(
                sent.map(drop).map_err(|error| error.contains("AuthorizationException")),
                if may_write { Ok(()) } else { Err(true) }
            );
        }
    }
}

#[test]
fn acls_that_cannot_be_read_stop_nothing_and_unchanged_ones_cause_no_writes() {
    let port = Port::reserve();
    let source = guarded_node(&port).set("super.users", "User:root").start();
    add_user(&source, "root");
    let mut root = log_in(port.address(), "root");
    grant(&mut root, "ANONYMOUS", &["ALLOW ALL TOPIC *"]);
    let many: Vec<_> = (0..2000).map(|group| format!("ALLOW READ GROUP idle-{group}")).collect();
    grant(&mut root, "idler", &many.iter().map(String::as_str).collect::<Vec<_>>());
    let client = source.client();
    client.create_topic("open", 1, &[]);
    client.fill("open", 10, 10);

    let mut node = blank_node().mirror(source.address(), "open").start();
    assert_mirrored(&client, &node, "open");
    let row = node.wait_for_row("the ACL error", |row| row.acl_sync_error.is_some());
    assert_eq!((row.acl_sync_age_ms, row.error_message), (None, None));
    assert!(node.ask("describe").success().contains("needs DESCRIBE on the source's cluster"));
    node.change("promote --mirror default --all --quiet-period 100ms --dry-run");

    // A client without rights on the cluster can neither see nor change mirrors.
    source.ask("list").assert_failure(1, "CLUSTER_AUTHORIZATION_FAILED");
    grant(&mut root, "*", &["ALLOW DESCRIBE CLUSTER kafka-cluster"]);
    assert_eq!(source.list().len(), 0);
    for line in [
        "pause --mirror a",
        "failover --mirror a --all",
        "add --mirror a --topic a",
        "delete --mirror a",
    ] {
        source.ask(line).assert_failure(1, "do not allow Alter on this Cluster for User:ANONYMOUS");
    }

    wait_for_acl_sync(&node);
    assert_eq!(node.describe()[0].acl_sync_error, None);
    assert_eq!(acls_of(&mut Wire::connect(node.address()), "idler").len(), 2000);
    node.kill_and_start();
    (0..3).for_each(|_| wait_for_acl_sync(&node));
    assert_eq!(read_batches(&node.partition_dir("__kmirror_acls", 0)).len(), 1);
}

#[test]
fn a_source_without_an_authorizer_is_no_error() {
    let (_kafka, _source, node) = small_copy("no-authorizer");
    wait_for_acl_sync(&node);
    assert_eq!(node.describe()[0].acl_sync_error, None);
}

/// Gives a source more ACLs.
fn add_acls(source: &Node, user: &str, lines: &[&str]) {
    let creations = lines.iter().map(|line| acl(user, line)).collect();
    let request = CreateAclsRequest::default().with_creations(creations);
    let answer = Wire::connect(source.address()).call(3, &request);
    assert!(answer.results.iter().all(|result| result.error_code == 0));
}

/// Waits until `user` has the ACL `line`, and returns all that the user has at that moment.
fn acls_with(node: &Node, user: &str, line: &str) -> Vec<String> {
    let read = || acls_of(&mut Wire::connect(node.address()), user);
    wait_for(line, read, |acls| acls.iter().any(|acl| acl == line))
}

#[test]
fn a_new_topic_gets_its_grants_between_two_syncs_and_never_without_its_denial() {
    let (mut source, client) = node_with("new-first", 1);
    client.create_topic("older", 1, &[]);
    add_acls(&source, "ann", &["ALLOW WRITE TOPIC *", "DENY WRITE TOPIC older"]);
    let node = blank_node()
        .set("mirror.metadata.refresh.interval.ms", "3600000")
        .mirror(source.address(), "new-.*")
        .start();
    let mut expected = acls_with(&node, "ann", "ALLOW WRITE TOPIC new-first");

    for topic in ["older", "later", "new-found"] {
        let lines = ["ALLOW", "DENY"].map(|permission| format!("{permission} WRITE TOPIC {topic}"));
        if topic != "older" {
            add_acls(&source, "ann", &[&lines[1]]);
            client.create_topic(topic, 1, &[]);
        }
        match topic {
            // A mirror that has lost its connection looks at the source, and discovers the topic.
            "new-found" => source.kill_and_start(),
            _ => _ = node.change(&format!("add --mirror default --topic {topic}")),
        }
        expected.extend(lines.clone());
        expected.sort();
        assert_eq!(acls_with(&node, "ann", &lines[0]), expected);
    }
    // So no grant was stored before its denial, however briefly.
    assert_eq!(read_batches(&node.partition_dir("__kmirror_acls", 0)).len(), 4);
}

#[test]
fn an_acl_sync_error_holds_up_a_promotion_and_a_failover_mentions_it() {
    let (kafka, source) = source_with("unsynced-acls", 1);
    let proxy = Proxy::start(&kafka);
    proxy.intercept(|response| {
        if response.api_key == ApiKey::DescribeAcls as i16 {
            // The error code follows the header and the throttle time.
            response.bytes[9..11].copy_from_slice(&(-1_i16).to_be_bytes());
        }
        Action::Forward
    });
    let node = blank_node().mirror(proxy.address(), "unsynced-acls").start();
    assert_mirrored(&source, &node, "unsynced-acls");
    let promote = "promote --mirror default --all --quiet-period 100ms";
    let reason = "the ACLs are not synced: the source answers UNKNOWN_SERVER_ERROR";
    let attempt = || node.ask(&format!("{promote} --timeout 2s"));
    let is_settled = |outcome: &Outcome| outcome.code == Some(0) || outcome.stderr.contains(reason);
    wait_for("the obstacle", attempt, is_settled).assert_failure(1, reason);
    let notes = node.change("failover --mirror default --all --dry-run").notes;
    assert!(notes.iter().any(|note| note == reason), "{notes:?}");

    proxy.heal();
    assert_eq!(node.change(promote).notes, [""; 0]);
}

#[test]
fn a_mirror_that_is_made_again_drops_the_earlier_grants_on_its_own_topics_only() {
    for name in ["first", "second"] {
        let (source, client) = node_with("again", 1);
        client.create_topic("apart", 1, &[]);
        add_acls(&source, "ann", &["ALLOW WRITE TOPIC a+", "DENY READ TOPIC a+"]);
        let node = blank_node().start();
        attach(&node, "first", source.address(), "again,apart");
        acls_with(&node, "ann", "ALLOW WRITE TOPIC again");
        node.change("failover --mirror first --all");
        node.change("delete --mirror first");

        let (other, _client) = node_with("again", 1);
        add_acls(&other, "ann", &["ALLOW DESCRIBE TOPIC again"]);
        attach(&node, name, other.address(), "again");
        assert_eq!(
            acls_with(&node, "ann", "ALLOW DESCRIBE TOPIC again"),
            ["ALLOW DESCRIBE TOPIC again", "ALLOW WRITE TOPIC apart", "DENY READ TOPIC a+"]
        );
    }
}
