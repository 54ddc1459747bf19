//! `kmirror export`, and stock Kafka on what it has written.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::MetadataRequest;
use kmirror_harness::{
    Authority, Client, Cluster, ExportedKafka, Isolation, NewRecord, Node, Outcome, Placement,
    Port, RawBatch, Record, Release, Scratch, Settings, Wire, files_with_extension, run_briefly,
    wait_for, wait_for_copy, wait_until,
};

use crate::checks::tree;
use crate::fixtures::{
    BINARY, attach, blank_node, node_with, numbered, positions, write_codecs, write_compacted,
    write_transactions, write_trimmed, write_unfinished,
};
use crate::guarded::{acls_of, add_user, grant, guarded_node, jaas, password};

/// Their hashes in Java are positive, negative, the least there is, and made of surrogates.
const GROUPS: [&str; 4] = ["a", "billing", "polygenelubricants", "gruppe-\u{1d11e}"];

/// Where the exported broker listens.
struct Ports {
    clients: Port,
    controller: Port,
    replication: Port,
}

impl Ports {
    fn reserve() -> Self {
        Self { clients: Port::reserve(), controller: Port::reserve(), replication: Port::reserve() }
    }

    /// An export that leaves the listeners for clients to its other arguments.
    fn command(&self, directory: &Path) -> Command {
        let mut command = Command::new(BINARY);
        command.args(["export", "--override", "group.initial.rebalance.delay.ms=0"]);
        command.args(["--controller-listen", self.controller.address()]);
        command.args(["--replication-listen", self.replication.address()]);
        command.arg("--data-dir").arg(directory);
        command
    }

    fn export(&self, directory: &Path) -> Outcome {
        run_briefly(self.command(directory).args(["--listen", self.clients.address()]))
    }
}

/// Runs `kmirror COMMAND --data-dir DIRECTORY`.
fn on_directory(line: &str, directory: &Path) -> Outcome {
    run_briefly(Command::new(BINARY).args(line.split(' ')).arg("--data-dir").arg(directory))
}

/// The ID and the number of partitions of each topic but that of the group offsets.
fn topics(address: &str) -> BTreeMap<String, (String, usize)> {
    let metadata = Wire::connect(address).call(12, &MetadataRequest::default().with_topics(None));
    let mut topics: BTreeMap<_, _> = (metadata.topics.into_iter())
        .map(|topic| {
            (topic.name.unwrap().to_string(), (topic.topic_id.to_string(), topic.partitions.len()))
        })
        .collect();
    topics.retain(|name, _| !["__consumer_offsets", "__transaction_state"].contains(&&**name));
    topics
}

/// The start, the end and the records of a partition, at both isolation levels.
type Views = [(i64, i64, Vec<Record>); 2];

fn contents(client: &Client) -> BTreeMap<(String, i32), Views> {
    let mut contents = BTreeMap::new();
    for (topic, (_, partitions)) in topics(client.address()) {
        for partition in 0..partitions as i32 {
            let views = Isolation::BOTH.map(|level| client.read(&topic, partition, level));
            let views = views.map(|view| (view.start, view.end, view.records));
            contents.insert((topic.clone(), partition), views);
        }
    }
    contents
}

/// A failed-over node with topics of every shape, whose names start with `prefix`.
fn failed_over_node(prefix: &str) -> Node {
    let (kafka, name) = (Cluster::shared(Release::LATEST), |topic| format!("{prefix}-{topic}"));
    let source = kafka.client();
    write_codecs(&source, &name("codecs"));
    write_compacted(&source, &name("compacted"));
    write_trimmed(&source, &name("trimmed"));
    write_transactions(&source, &name("transactions"));
    source.create_topic(&name("unfinished"), 1, &[]);
    let open = write_unfinished(&source, &name("unfinished"));
    source.create_topic(&name("emptied"), 1, &[]);
    source.fill(&name("emptied"), 7, 10);
    source.delete_records(&name("emptied"), 0, 7);

    let node = (blank_node().set("log.segment.bytes", "4096"))
        .mirror(kafka.address(), &name(".*"))
        .set_mirror("isolation.level", "read_uncommitted")
        .set_mirror("mirror.topic.properties.exclude", "segment.bytes")
        .start();
    for topic in ["codecs", "compacted", "trimmed", "transactions", "emptied"] {
        wait_for_copy(&source, &node, &name(topic));
    }
    node.wait_for_offset(&name("unfinished"), 0, 9);
    node.change("failover --mirror default --all");
    open.iter().for_each(|producer| producer.abort());
    // No cleaner may change it while it is compared.
    node.client().set_topic_config(&name("compacted"), "min.compaction.lag.ms", "3600000");
    node
}

fn kafka_takes_over(release: Release, prefix: &str) {
    let mut node = failed_over_node(prefix);
    let (client, [trimmed, transactions]) =
        (node.client(), ["trimmed", "transactions"].map(|topic| format!("{prefix}-{topic}")));
    client.try_commit(&GROUPS, &trimmed, 25, "kept").unwrap();
    // Each of these would stop Kafka, or its follower.
    let odd = [
        ("segment.bytes", "100000"),
        ("segment.index.bytes", "4"),
        ("index.interval.bytes", "0"),
        ("compression.gzip.level", "0"),
        ("compression.lz4.level", "99"),
        ("cleanup.policy", "delete,,delete"),
        ("max.message.bytes", "3000000"),
    ];
    client.create_topic("odd", 2, &odd);
    let (mut wire, foreign_id) = (Wire::connect(node.address()), (1 << 39) + 5);
    for sequence in 0..20 {
        let batch = RawBatch::of(&["own"]).by(foreign_id, 0, sequence);
        assert_eq!(wire.produce("odd", 0, &batch.encode()).error_code, 0);
    }
    let large = [NewRecord::value("large").padded(1_500_000)];
    client.producer(&[("max.request.size", "3000000")]).send("odd", 0, large);
    grant(&mut wire, "ann", &["ALLOW READ TOPIC odd", "DENY WRITE TOPIC o+ ::1"]);
    let (cluster_id, known, before) =
        (client.cluster_id(), topics(node.address()), contents(&client));
    assert!(before[&("__mirror_state".into(), 0)][0].2.iter().any(|record| {
        record.key.as_ref().is_some_and(|key| key.contains("lastMirroredOffset"))
    }));
    node.kill();

    let ports = Ports::reserve();
    let said = ports.export(&node.data_dir()).success();
    let command =
        format!("kafka-server-start.sh {}/server.properties\n", node.data_dir().display());
    assert!(said.ends_with(&command) && said.contains("10 partitions of 7 topics"), "{said}");
    assert!(said.contains("segment.bytes is changed to the nearest value"), "{said}");
    assert!(!tree(&node.data_dir().join("saved")).is_empty());
    let mut kafka = ExportedKafka::start(release, &node.data_dir());
    let client = Client::connect(ports.clients.address());
    assert_eq!((&client.cluster_id(), &topics(client.address())), (&cluster_id, &known));
    assert_eq!(contents(&client), before);
    assert_eq!(client.topic_config(&trimmed, "retention.ms").unwrap(), "-1");
    assert_eq!(client.topic_config("odd", "max.message.bytes").unwrap(), "3000000");
    let mut wire = Wire::connect(client.address());
    assert_eq!(acls_of(&mut wire, "ann"), ["ALLOW READ TOPIC odd", "DENY WRITE TOPIC o+"]);
    assert_eq!(wire.new_producer_id(), foreign_id + 1);

    for group in GROUPS {
        let commit = client.last_commit(group, &trimmed, 0).expect(group);
        assert_eq!((commit.offset, &*commit.metadata), (25, "kept"));
    }
    assert_eq!(client.join("billing", &trimmed, &[]).receive(5), positions([0], 25..30));

    let producer = client.transactional_producer("after-the-export");
    producer.send(&transactions, 0, ["aborted"]);
    producer.abort();
    let end = producer.send(&transactions, 0, ["new"])[0] + 2;
    producer.commit();
    wait_until("the marker", || client.end_offset(&transactions, 0, Isolation::Committed) == end);
    let view = client.read(&transactions, 0, Isolation::Committed);
    assert!(view.values().ends_with(&["new"]) && !view.values().contains(&"aborted"));

    let (before, second) = (contents(&client), Port::reserve());
    let listener = format!("PLAINTEXT://{}", second.address());
    kafka.add_broker(&cluster_id, &[("listeners", &listener), ("advertised.listeners", &listener)]);
    wait_until("the second broker", || client.live_brokers().len() == 2);
    before.keys().for_each(|(topic, partition)| client.reassign(topic, *partition, &[2]));
    for topic in known.keys() {
        let moved = |all: &Vec<Placement>| all.iter().all(|one| one.replicas == [2]);
        wait_for("the second broker to have it all", || client.placements(topic), moved);
    }
    assert_eq!(contents(&client), before);
}

#[test]
fn kafka_4_4_takes_over_with_the_same_records_groups_and_ids() {
    kafka_takes_over(Release::V4_4, "exported44");
}

#[test]
fn kafka_3_9_takes_over_with_the_same_records_groups_and_ids() {
    kafka_takes_over(Release::V3_9, "exported39");
}

/// A stopped node with a login, on which ann may write to `door` and bob may not.
fn stopped_guarded_node(more_acls: &[&str]) -> Node {
    let port = Port::reserve();
    let mut node = guarded_node(&port).start();
    node.client().create_topic("door", 1, &[]);
    let mut wire = Wire::connect(node.address());
    ["ann", "bob"].iter().for_each(|user| add_user(&node, user));
    grant(&mut wire, "ann", &["ALLOW WRITE TOPIC do+"]);
    grant(&mut wire, "bob", &[&["ALLOW WRITE TOPIC door"], more_acls].concat());
    node.stop();
    node
}

fn send(address: &str, settings: Settings) -> Result<Vec<i64>, String> {
    Client::connect(address).producer(settings).try_send("door", 0, ["hello"])
}

fn send_as(address: &str, mechanism: &str, user: &str, password: &str) -> Result<Vec<i64>, String> {
    let jaas = jaas(mechanism, user, password);
    let login = [("sasl.mechanism", mechanism), ("sasl.jaas.config", &jaas)];
    send(address, &[&login[..], &[("security.protocol", "SASL_PLAINTEXT")]].concat())
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<i64>, String>, exception: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(exception)), "{outcome:?}");
}

#[test]
fn users_and_acls_hold_even_without_the_nodes_settings() {
    let node = stopped_guarded_node(&["DENY WRITE TOPIC door 127.0.0.0/8"]);
    let ports = Ports::reserve();
    let said = ports.export(&node.data_dir()).success();
    assert!(said.contains("Kafka asks for SCRAM") && said.contains("it takes Kafka 4.4"), "{said}");
    let mode =
        |name| fs::metadata(node.data_dir().join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["kafka", "server.properties", "users"].map(mode), [0o700, 0o600, 0o700]);

    let mut kafka = ExportedKafka::start(Release::V4_4, &node.data_dir());
    let address = ports.clients.address();
    assert_eq!(send_as(address, "SCRAM-SHA-256", "ann", &password("ann")), Ok(vec![0]));
    kafka.kill_and_start();
    assert_eq!(send_as(address, "SCRAM-SHA-512", "ann", &password("ann")), Ok(vec![1]));
    assert_refused(send_as(address, "SCRAM-SHA-512", "ann", "wrong"), "SaslAuthentication");
    assert_refused(send_as(address, "SCRAM-SHA-512", "bob", &password("bob")), "Authorization");
    for port in [&ports.controller, &ports.replication] {
        assert_refused(
            send_as(port.address(), "PLAIN", "ann", &password("ann")),
            "SaslAuthentication",
        );
    }
}

#[test]
fn the_nodes_listeners_are_kept_and_a_second_broker_logs_in() {
    let node = stopped_guarded_node(&["DENY WRITE TOPIC door"]);
    let (ca, ports, tls) = (Authority::create(), Ports::reserve(), Port::reserve());
    ["node", "ann", "bob"].iter().for_each(|name| ca.issue_to(name, &format!("/O=Shop/CN={name}")));
    ca.run(
        "openssl pkcs12 -export -passout pass:s3cret -in node.crt -inkey node.key -out node.p12",
    );
    fs::write(ca.path("secrets"), "store=s3cret").unwrap();
    let settings = [
        format!("listeners=SASL_PLAINTEXT://{},OUTER://{}", ports.clients.address(), tls.address()),
        "listener.security.protocol.map=OUTER:SSL".into(),
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512".into(),
        "listener.name.outer.ssl.keystore.location=node.p12".into(),
        format!("ssl.keystore.password=${{file:{}:store}}", ca.path("secrets")),
        "ssl.truststore.location=ca.crt".into(),
        "ssl.client.auth=required".into(),
        r"ssl.principal.mapping.rules=RULE:^CN=(\\w+),.*$/$1/".into(),
    ];
    fs::write(ca.path("node.properties"), settings.join("\n")).unwrap();
    let mut command = ports.command(&node.data_dir());
    let said = run_briefly(command.current_dir(ca.path("")).args(["--config", "node.properties"]))
        .success();
    assert!(said.contains("does not offer PLAIN"), "{said}");
    let written = fs::read_to_string(node.data_dir().join("server.properties")).unwrap();
    assert!(!written.contains("s3cret") && !written.contains("ANONYMOUS"), "{written}");

    let mut kafka = ExportedKafka::start(Release::V3_9, &node.data_dir());
    let send_with_certificate = |name: &str| {
        let (trusted, own) = (ca.path("ca.crt"), ca.path(&format!("{name}.pem")));
        let settings = [
            ("security.protocol", "SSL"),
            ("ssl.truststore.type", "PEM"),
            ("ssl.truststore.location", &trusted),
            ("ssl.keystore.type", "PEM"),
            ("ssl.keystore.location", &own),
        ];
        send(tls.address(), &settings)
    };
    assert_eq!(send_with_certificate("ann"), Ok(vec![0]));
    assert_refused(send_with_certificate("bob"), "Authorization");
    let log_in = |mechanism| send_as(ports.clients.address(), mechanism, "ann", &password("ann"));
    assert_eq!(log_in("SCRAM-SHA-512"), Ok(vec![1]));
    assert_refused(log_in("SCRAM-SHA-256"), "UnsupportedSaslMechanism");

    let second = Port::reserve();
    let listener = format!("REPLICATION://{}", second.address());
    let cluster_id = said.split([' ', ':']).nth(2).unwrap();
    kafka.add_broker(cluster_id, &[("listeners", &listener), ("advertised.listeners", &listener)]);
}

#[test]
fn a_node_that_had_a_login_is_never_exported_open() {
    let (port, ports) = (Port::reserve(), Ports::reserve());
    let mut node = guarded_node(&port).start();
    node.stop();
    ports.export(&node.data_dir()).success();
    let written = fs::read_to_string(node.data_dir().join("server.properties")).unwrap();
    assert!(written.contains("StandardAuthorizer") && !written.contains(":PLAINTEXT"), "{written}");
}

#[test]
fn a_refusal_says_what_to_do_and_changes_nothing() {
    let (source, client) = node_with("orders", 1);
    client.producer(&[]).send("orders", 0, numbered(3));
    let mut node = blank_node().start();
    let directory = node.data_dir();
    attach(&node, "east", source.address(), "orders");
    wait_for_copy(&client, &node, "orders");
    on_directory("export", &directory).assert_failure(1, "a node is running on");
    node.change("pause --mirror east");
    node.stop();
    let refusal = on_directory("export", &directory);
    refusal.assert_failure(1, "not been failed over: orders in mirror east.");
    refusal.assert_failure(1, "kmirror failover --mirror east --all");
    node.start();
    node.change("failover --mirror east --all");
    node.stop();

    let before = tree(&directory);
    for (arguments, cause) in [
        ("--listen 0.0.0.0:9092", "without authentication"),
        ("--listen 127.0.0.1:0", "it needs a fixed port"),
        ("--listen 127.0.0.1:65535", "pass --controller-listen"),
        ("--controller-listen 0.0.0.0:9093", "brokers talk there without TLS"),
        (
            "--controller-listen 0.0.0.0:9093 --override mirror.network.trusted=true",
            "name the host",
        ),
        ("--controller-listen 127.0.0.1:9192", "another of its listeners has that port"),
        ("--listen SSL://127.0.0.1:9092", "ssl.keystore.location"),
    ] {
        on_directory(&format!("export {arguments}"), &directory).assert_failure(1, cause);
    }
    let said = on_directory("export --dry-run", &directory).success();
    assert!(
        said.starts_with("Would export") && said.contains("CONTROLLER://127.0.0.1:9193"),
        "{said}"
    );
    assert!(tree(&directory) == before);

    fs::write(directory.join("server.properties"), "mine").unwrap();
    on_directory("export", &directory).assert_failure(1, "server.properties is in the way");
    fs::remove_file(directory.join("server.properties")).unwrap();
    let segment = files_with_extension(&node.partition_dir("orders", 0), "log").remove(0);
    let mut bytes = fs::read(&segment).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&segment, bytes).unwrap();
    on_directory("export", &directory).assert_failure(1, "0.log is damaged at byte 0: its CRC");
    node.start();

    let absent = directory.join("absent");
    on_directory("export", &absent).assert_failure(1, "is not a kmirror data directory");
    assert!(!absent.exists());
    run_briefly(Command::new(BINARY).arg("export")).assert_failure(2, "--data-dir");
}

/// A stopped node whose topic `orders` has three segments, of which the source has deleted the first.
fn node_with_hidden_segment() -> Node {
    let source = blank_node().start();
    let client = source.client();
    client.create_topic("orders", 1, &[("segment.bytes", "1024")]);
    let mut node = blank_node().start();
    attach(&node, "east", source.address(), "orders");
    for value in ["hidden", "second", "third"] {
        client.producer(&[]).send("orders", 0, [NewRecord::value(value).padded(900)]);
    }
    wait_for_copy(&client, &node, "orders");
    client.delete_records("orders", 0, 1);
    wait_for_copy(&client, &node, "orders");
    node.change("failover --mirror east --all");
    node.stop();
    node
}

#[test]
fn an_export_can_be_interrupted_at_every_step_and_repeated() {
    let (mut node, ports, scratch) =
        (node_with_hidden_segment(), Ports::reserve(), Scratch::create());
    let (directory, original) = (node.data_dir(), scratch.path().join("original"));
    let copy = |from: &Path, to: &Path| {
        run_briefly(Command::new("cp").arg("-a").args([from, to])).success()
    };
    // Without it, each copy is small.
    fs::remove_file(directory.join("kmirror.reserve")).unwrap();
    copy(&directory, &original);
    let outcome = || {
        let mut files = tree(&directory);
        // It holds the time.
        files.get_mut(Path::new("kafka/bootstrap.checkpoint")).unwrap().fill(0);
        files
    };
    ports.export(&directory).success();
    let expected = outcome();
    let segments = |name| files_with_extension(&directory.join(name), "log");
    let (hidden, kept) = (segments("orders-0"), segments("kafka/orders-0"));
    assert!(hidden.len() == 1 && hidden[0].ends_with("00000000000000000000.log"), "{hidden:?}");
    assert!(kept.len() == 2 && kept.iter().all(|path| path.metadata().unwrap().nlink() == 1));

    let (countdown, mut sides) = (scratch.path().join("countdown"), [0, 0]);
    for step in 0.. {
        fs::remove_dir_all(&directory).unwrap();
        copy(&original, &directory);
        fs::write(&countdown, step.to_string()).unwrap();
        let mut command = ports.command(&directory);
        command.args(["--listen", ports.clients.address()]).env("KMIRROR_CRASH_FILE", &countdown);
        if run_briefly(&mut command).code == Some(0) {
            break;
        }
        assert!(!countdown.exists() && !directory.join("server.properties").exists());
        let is_decided =
            fs::read_to_string(directory.join("kmirror.json")).unwrap().contains("exported");
        sides[usize::from(is_decided)] += 1;
        if is_decided {
            on_directory("run --listen 127.0.0.1:0", &directory)
                .assert_failure(1, "has been exported");
        }
        ports.export(&directory).success();
        assert!(outcome() == expected, "after a crash at step {step}");
    }
    assert!(sides.iter().all(|&steps| steps > 3), "{sides:?}");

    fs::write(directory.join("server.properties"), "edited").unwrap();
    let before = tree(&directory);
    assert!(on_directory("export", &directory).success().contains("was exported before"));
    assert!(tree(&directory) == before);

    // Up to the last step before the decision, the node can go on as if nothing had happened.
    fs::remove_dir_all(&directory).unwrap();
    copy(&original, &directory);
    fs::write(&countdown, (sides[0] - 1).to_string()).unwrap();
    run_briefly(ports.command(&directory).env("KMIRROR_CRASH_FILE", &countdown));
    assert!(directory.join("kmirror.exporting/meta.properties").exists());
    node.start();
    assert_eq!(node.client().read("orders", 0, Isolation::Committed).offsets(), [1, 2]);
    assert!(!directory.join("kmirror.exporting").exists());
}
