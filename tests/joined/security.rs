//! A destination with TLS, SASL and an authorizer.

use std::process::Command;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{CreateAclsRequest, FetchRequest};
use kafka_protocol::protocol::StrBytes;
use kmirror_harness::{Authority, Outcome, Scratch, Tool, kcat, run};

use super::*;
use crate::fixtures::BINARY;
use crate::guarded::{acl, acls_of, jaas, log_in, password};
use crate::secured_kafka::SECURED;

type Settings = Vec<(String, String)>;

/// What `docs/joining.md` lists.
const LEAST_RIGHTS: [&str; 9] = [
    "CLUSTER_ACTION CLUSTER kafka-cluster",
    "ALTER CLUSTER kafka-cluster",
    "DESCRIBE_CONFIGS CLUSTER kafka-cluster",
    "CREATE TOPIC *",
    "ALTER TOPIC *",
    "ALTER_CONFIGS TOPIC *",
    "READ TOPIC *",
    "WRITE TOPIC __mirror_state",
    "READ GROUP *",
];

fn owned(settings: &[(&str, &str)]) -> Settings {
    settings.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

/// What brokers and nodes have in common. Tests come in on PLAINTEXT, as a super user.
fn common(ca: &Authority, holder: &str, inter_broker: &str, mechanism: &str) -> Settings {
    let map = "PLAINTEXT:PLAINTEXT,CONTROLLER:SSL,MUTUAL:SSL,SASL:SASL_PLAINTEXT,BOTH:SASL_SSL";
    let mut settings = owned(&[
        ("listener.security.protocol.map", map),
        ("inter.broker.listener.name", inter_broker),
        ("sasl.mechanism.inter.broker.protocol", mechanism),
        ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256"),
        ("super.users", "User:ANONYMOUS;User:CN=broker;User:broker"),
        ("ssl.keystore.type", "PEM"),
        ("ssl.keystore.location", &ca.path(&format!("{holder}.pem"))),
        ("ssl.truststore.type", "PEM"),
        ("ssl.truststore.location", &ca.path("ca.crt")),
        ("listener.name.controller.ssl.client.auth", "required"),
        ("listener.name.mutual.ssl.client.auth", "required"),
    ]);
    let users = ["broker", "node", "reader", "viewer"]
        .map(|user| format!(" user_{user}=\"{}\"", password(user)))
        .concat();
    for listener in ["sasl", "both"] {
        let plain = jaas("PLAIN", holder, &password(holder)).replace(';', &format!("{users};"));
        settings.push((format!("listener.name.{listener}.plain.sasl.jaas.config"), plain));
        settings.push((
            format!("listener.name.{listener}.scram-sha-256.sasl.jaas.config"),
            jaas("SCRAM", holder, &password(holder)),
        ));
    }
    settings
}

fn grant(kafka: &Cluster, user: &str, right: &str) {
    let request =
        CreateAclsRequest::default().with_creations(vec![acl(user, &format!("ALLOW {right}"))]);
    assert_eq!(Wire::connect(kafka.address()).call(3, &request).results[0].error_code, 0);
}

fn check(kafka: &Cluster, settings: &Settings) -> Outcome {
    let scratch = Scratch::create();
    let path = scratch.path().join("node.properties");
    let listeners = kafka
        .listener_names()
        .map(|name| format!("{name}://127.0.0.1:0"))
        .collect::<Vec<_>>()
        .join(",");
    let own = owned(&[
        ("node.id", "900"),
        ("controller.quorum.bootstrap.servers", &kafka.controller_addresses()),
        ("listeners", &listeners),
    ]);
    std::fs::write(
        &path,
        own.iter()
            .chain(settings)
            .map(|(key, value)| format!("{key}={value}\r\n"))
            .collect::<String>(),
    )
    .unwrap();
    run(Command::new(BINARY).args(["check", "--config"]).arg(path))
}

/// A cluster and a node with the least rights, whose brokers log in to each other like this.
fn secured(ca: &Authority, inter_broker: &str, mechanism: &str) -> (Cluster, NodeBuilder) {
    let mut builder = cluster(Release::LATEST, 2).property(
        "authorizer.class.name",
        "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    );
    for (name, protocol) in [("MUTUAL", "SSL"), ("SASL", "SASL_PLAINTEXT"), ("BOTH", "SASL_SSL")] {
        builder = builder.listener(name, protocol);
    }
    let kafka = common(ca, "broker", inter_broker, mechanism)
        .iter()
        .fold(builder, |builder, (key, value)| builder.property(key, value))
        .start();
    for user in ["broker", "node"].into_iter().filter(|_| mechanism != "PLAIN") {
        let line = format!(
            "--alter --entity-type users --entity-name {user} --add-config SCRAM-SHA-256=[password={}]",
            password(user)
        );
        run(Tool::Configs
            .command()
            .args(["--bootstrap-server", kafka.address()])
            .args(line.split(' ')))
        .success();
    }
    let settings = common(ca, "node", inter_broker, mechanism);
    let (first, rest) = LEAST_RIGHTS.split_at(3);
    let grant_all = |rights: &[&str]| {
        rights.iter().for_each(|right| {
            ["node", "CN=node"].into_iter().for_each(|user| grant(&kafka, user, right))
        })
    };
    grant_all(first);
    let missing = [
        "CREATE",
        "ALTER ",
        "ALTER_CONFIGS",
        "READ is denied on topics",
        "WRITE",
        "READ is denied on groups",
    ];
    wait_for(
        "check to name the rights",
        || check(&kafka, &settings),
        |outcome| {
            outcome.code == Some(1) && missing.iter().all(|right| outcome.stdout.contains(right))
        },
    );
    grant_all(rest);
    wait_for("check to pass", || check(&kafka, &settings), |outcome| outcome.code == Some(0));
    let node = settings.iter().fold(guest(&kafka, NODE), |node, (key, value)| node.set(key, value));
    (kafka, node)
}

fn authority() -> Authority {
    let ca = Authority::create();
    ["broker", "node", "reader"]
        .into_iter()
        .for_each(|name| ca.issue_to(name, &format!("/CN={name}")));
    ca
}

fn follower_fetch(topic: &str) -> FetchRequest {
    let partition = FetchPartition::default().with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default()
        .with_topic(StrBytes::from_string(topic.into()).into())
        .with_partitions(vec![partition]);
    FetchRequest::default()
        .with_replica_id(2.into())
        .with_max_bytes(1 << 20)
        .with_topics(vec![topic])
}

#[test]
fn the_clusters_own_acls_decide_what_a_client_gets_through_the_node() {
    let (ca, topic) = (authority(), "joined-guarded");
    let (kafka, node) = secured(&ca, "SASL", "PLAIN");
    let origin = SECURED.source_with(topic);
    SECURED.grant("reader", &format!("READ TOPIC {topic}"));
    SECURED.grant("reader", &format!("WRITE TOPIC {topic}"));
    SECURED.grant("viewer", &format!("DESCRIBE TOPIC {topic}"));
    let mut node = node.mirror(SECURED.kafka.address(), topic).start();
    assert_replicated(&SECURED.kafka, &kafka, &node, topic);
    let of_topic = || {
        ["reader", "viewer", "*"]
            .into_iter()
            .flat_map(|user| acls_of(&mut Wire::connect(kafka.address()), user))
            .filter(|line| line.contains(topic))
            .collect::<Vec<_>>()
    };
    wait_for("three grants and the fence", of_topic, |acls| acls.len() == 4);

    let read_as = |user: &str| {
        let login = [
            format!("sasl.username={user}"),
            format!("sasl.password={}", password(user)),
            format!("ssl.ca.location={}", ca.path("ca.crt")),
        ];
        let settings = ["security.protocol=sasl_ssl", "sasl.mechanism=PLAIN"]
            .into_iter()
            .chain(login.iter().map(String::as_str));
        let arguments: Vec<_> = ["-C", "-t", topic, "-e", "-f", "%o\n"]
            .into_iter()
            .chain(settings.flat_map(|one| ["-X", one]))
            .collect();
        kcat(node.listener("BOTH"), &arguments)
    };
    assert_eq!(
        wait_for(
            "every broker to know the grant",
            || read_as("reader"),
            |read| read.code == Some(0)
        )
        .stdout
        .lines()
        .count(),
        10
    );
    let refused = read_as("viewer");
    assert!(
        refused.stdout.is_empty() && refused.stderr.contains("uthorization failed"),
        "{refused:?}"
    );

    let (address, consumer) =
        (node.listener("SASL").to_owned(), follower_fetch(topic).with_replica_id((-1).into()));
    let answer =
        log_in(&address, "viewer").call(12, &consumer).responses.remove(0).partitions.remove(0);
    assert!(
        answer.records.is_none_or(|records| records.is_empty())
            && answer.preferred_read_replica.0 > 0
    );
    for mut wire in [
        log_in(&address, "reader"),
        Wire::connect(&address),
        Wire::connect(node.listener("PLAINTEXT")),
    ] {
        wire.send(12, &follower_fetch(topic));
        assert!(wire.is_closed(), "a client has been taken for a follower");
    }
    let mut stranger = Wire::connect(&address);
    stranger.send(12, &consumer);
    assert!(stranger.is_closed());
    assert!(node.log().contains("MUTUAL can read mirror topics only after a failover"));

    node.change("failover --mirror default --all");
    wait_for("the fence to go", of_topic, |acls| acls.len() == 3);
    let login = jaas("PLAIN", "reader", &password("reader"));
    let settings = [
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.jaas.config", &login),
    ];
    assert_eq!(
        Client::connect(kafka.broker(1).listener("SASL")).producer(&settings).send(
            topic,
            0,
            ["after"]
        ),
        [10]
    );
    assert!(!node.log().contains(&password("node")));
    node.stop();
    origin.delete_topic(topic);
}

#[test]
fn followers_log_in_with_certificates_or_scram() {
    let ca = authority();
    for (listener, mechanism, topic) in
        [("MUTUAL", "PLAIN", "joined-mutual"), ("BOTH", "SCRAM-SHA-256", "joined-scram")]
    {
        let (kafka, node) = secured(&ca, listener, mechanism);
        let (source, origin) = crate::fixtures::source_with(topic, 1);
        origin.fill(topic, 100, 100);
        let mut node = node.mirror(source.address(), topic).start();
        assert_replicated(&source, &kafka, &node, topic);
        if listener == "MUTUAL" {
            let files = [("ca", "ca.crt"), ("certificate", "reader.crt"), ("key", "reader.key")]
                .map(|(key, file)| format!("-Xssl.{key}.location={}", ca.path(file)));
            let listed = kcat(
                node.listener(listener),
                &["-L", "-m", "1", "-Xsecurity.protocol=ssl", &files[0], &files[1], &files[2]],
            );
            assert!(!listed.stdout.contains(topic), "a client has been given the node's rights");
            node.wait_for_log("its certificate cannot be relayed");
        }
        node.stop();
    }
}
