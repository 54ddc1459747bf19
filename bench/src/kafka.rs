//! The stock side: brokers set up for speed, and the Java clients that feed them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use kmirror_harness::{
    Authority, Broker, Cluster, ClusterBuilder, NodeBuilder, Release, Scratch, run, wait_until,
};

use crate::topic::Topic;

/// The collector and heap limit of `kafka-server-start.sh`, with every compiler tier.
const BROKER_JVM: [&str; 4] =
    ["-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35"];
/// A short pause is worth more than throughput to the client that measures delays.
const CLIENT_JVM: [&str; 3] = ["-Xmx512m", "-Xmn64m", "-XX:+UseSerialGC"];

const BROKER_PROPERTIES: [(&str, &str); 7] = [
    ("num.replica.fetchers", "2"),
    // A follower that hears of a partition before its leader does would sit out a whole second.
    ("replica.fetch.backoff.ms", "20"),
    // Free the disk for the next copy at once.
    ("log.initial.task.delay.ms", "0"),
    ("log.segment.delete.delay.ms", "500"),
    // Kafka's defaults. The harness's shorter ones would be charged to the brokers.
    ("broker.heartbeat.interval.ms", "2000"),
    ("broker.session.timeout.ms", "9000"),
    ("log.cleaner.backoff.ms", "15000"),
];

const TLS_LISTENER: &str = "TLS";

const CLIENT_SOURCES: [(&str, &str); 3] = [
    ("Delay.java", include_str!("../java/Delay.java")),
    ("JsonValues.java", include_str!("../java/JsonValues.java")),
    ("Load.java", include_str!("../java/Load.java")),
];

/// A source broker, and a follower once one is asked for.
pub struct Kafka {
    cluster: Cluster,
    classes: Scratch,
    /// It is there if copies are made over TLS.
    authority: Option<Authority>,
}

impl Kafka {
    pub fn start(dir: &Path, tls: bool) -> Result<Self> {
        let classes = Scratch::create_in(dir);
        let mut javac = Command::new("javac");
        javac.current_dir(classes.path()).args(["-proc:none", "-cp", &Release::LATEST.classpath()]);
        for (name, text) in CLIENT_SOURCES {
            fs::write(classes.path().join(name), text)?;
            javac.arg(name);
        }
        run(&mut javac).success();

        let mut builder = Cluster::builder(Release::LATEST).base_dir(dir).jvm_flags(&BROKER_JVM);
        for (key, value) in BROKER_PROPERTIES {
            builder = builder.property(key, value);
        }
        let authority = tls.then(Authority::create);
        if let Some(authority) = &authority {
            builder = replicate_over_tls(builder, authority);
        }
        Ok(Self { cluster: builder.start(), classes, authority })
    }

    /// Has `node` mirror `topic` through the listener that the follower uses.
    pub fn connect(&self, node: NodeBuilder, topic: &Topic) -> NodeBuilder {
        match &self.authority {
            None => node.mirror(self.source().address(), &topic.name),
            Some(authority) => node
                .mirror(self.source().listener(TLS_LISTENER), &topic.name)
                .set_mirror("security.protocol", "SSL")
                .set_mirror("ssl.truststore.location", &authority.path("ca.crt")),
        }
    }

    pub fn source(&self) -> &Broker {
        self.cluster.broker(1)
    }

    /// The second broker, after [`Self::add_follower`].
    pub fn follower(&self) -> &Broker {
        self.cluster.broker(2)
    }

    pub fn add_follower(&mut self) {
        self.cluster.add_broker();
    }

    /// Runs one of the programs in `bench/java` and returns what it printed.
    pub fn run_client(&self, class: &str, arguments: &[&dyn ToString]) -> String {
        let classpath =
            format!("{}:{}", self.classes.path().display(), Release::LATEST.classpath());
        let mut java = Release::LATEST.java(&CLIENT_JVM, "warn");
        java.env("CLASSPATH", classpath)
            .arg(class)
            .args(arguments.iter().map(|word| word.to_string()));
        run(&mut java).success()
    }

    /// Takes a finished copy away from the follower.
    pub fn withdraw_follower(&self, topic: &Topic) -> Result<()> {
        // Until it is in sync it is still being added, and the controller would then keep it.
        let admin = self.cluster.client();
        wait_until("the follower to be in sync", || {
            admin.placements(&topic.name).iter().all(|placement| placement.isr.len() == 2)
        });
        topic.reassign(&[self.source()])?;
        wait_for_deletion(self.follower(), topic);
        Ok(())
    }

    pub fn delete(&self, topic: &Topic) {
        self.cluster.client().delete_topic(&topic.name);
        wait_for_deletion(self.source(), topic);
    }
}

fn replicate_over_tls(builder: ClusterBuilder, authority: &Authority) -> ClusterBuilder {
    authority.issue("broker", "subjectAltName=IP:127.0.0.1", 30);
    builder
        .listener(TLS_LISTENER, "SSL")
        .property("inter.broker.listener.name", TLS_LISTENER)
        .property("ssl.keystore.type", "PEM")
        .property("ssl.keystore.location", &authority.path("broker.pem"))
        .property("ssl.truststore.type", "PEM")
        .property("ssl.truststore.location", &authority.path("ca.crt"))
}

/// Waits until `broker` has deleted its files of `topic`, so that the next run does not pay for it.
fn wait_for_deletion(broker: &Broker, topic: &Topic) {
    let prefix = format!("{}-", topic.name);
    wait_until("a broker to delete its replicas", || {
        let entries = fs::read_dir(broker.data_dir()).expect("list a broker's directory");
        !entries.flatten().any(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
    });
}
