//! Clusters of stock brokers on loopback.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, thread};

use rustix::process::Signal;

use crate::port::{Port, split_address};
use crate::process::{Process, run, write_properties};
use crate::release::LIGHT_JVM;
use crate::wait::{wait_for, wait_until};
use crate::{Client, Relay, Release, Scratch, archive};

/// What tests want of every broker: a quick start, quick reactions and no surprises.
const DEFAULTS: [(&str, &str); 13] = [
    ("auto.create.topics.enable", "false"),
    ("auto.leader.rebalance.enable", "false"),
    ("broker.heartbeat.interval.ms", "500"),
    ("broker.session.timeout.ms", "6000"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("log.cleaner.backoff.ms", "100"),
    ("log.cleaner.dedupe.buffer.size", "8388608"),
    // Tests write old timestamps, which must not expire.
    ("log.retention.ms", "-1"),
    ("offsets.topic.num.partitions", "1"),
    ("offsets.topic.replication.factor", "1"),
    ("transaction.state.log.min.isr", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("transaction.state.log.replication.factor", "1"),
];

const FIRST_CONTROLLER: i32 = 101;

/// The settings of a [`Cluster`].
pub struct ClusterBuilder {
    release: Release,
    broker_count: usize,
    controller_count: usize,
    properties: Vec<(String, String)>,
    broker_properties: Vec<(i32, String, String)>,
    /// The name and protocol of each listener besides the plaintext one.
    listeners: Vec<(String, String)>,
    relayed_listener: Option<String>,
    jvm_flags: Vec<String>,
    base_dir: PathBuf,
}

impl ClusterBuilder {
    /// How many brokers to start; one by default.
    pub fn brokers(mut self, count: usize) -> Self {
        self.broker_count = count;
        self
    }

    /// Starts controllers of their own, numbered from 101, in place of broker 1's.
    pub fn controllers(mut self, count: usize) -> Self {
        self.controller_count = count;
        self
    }

    /// Sets a property on every broker.
    pub fn property(mut self, key: &str, value: &str) -> Self {
        self.properties.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Sets a property on one broker.
    pub fn broker_property(mut self, id: i32, key: &str, value: &str) -> Self {
        self.broker_properties.push((id, key.to_owned(), value.to_owned()));
        self
    }

    /// Gives every broker one more listener, at [`Broker::listener`].
    pub fn listener(mut self, name: &str, protocol: &str) -> Self {
        self.listeners.push((name.to_owned(), protocol.to_owned()));
        self
    }

    /// Like [`Self::listener`], for one whose clients are sent through [`Broker::relay`].
    pub fn relayed_listener(mut self, name: &str, protocol: &str) -> Self {
        self.relayed_listener = Some(name.to_owned());
        self.listener(name, protocol)
    }

    /// Replaces the brokers' JVM flags, which by default trade peak speed for a quick start.
    pub fn jvm_flags(mut self, flags: &[&str]) -> Self {
        self.jvm_flags = flags.iter().map(ToString::to_string).collect();
        self
    }

    /// Keeps the cluster's files under `directory` instead of the system's temporary directory.
    pub fn base_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.base_dir = directory.into();
        self
    }

    /// Starts the cluster and waits until it serves.
    pub fn start(self) -> Cluster {
        archive::ensure();
        self.launch()
    }

    pub(crate) fn launch(self) -> Cluster {
        let scratch = Scratch::create_in(&self.base_dir);
        let (count, controllers) = (self.broker_count, self.controller_count as i32);
        let ids =
            if controllers == 0 { 1..2 } else { FIRST_CONTROLLER..FIRST_CONTROLLER + controllers };
        let quorum: Vec<_> = ids.map(|id| (id, Port::reserve())).collect();
        let zookeeper =
            (self.release == Release::V2_8).then(|| start_zookeeper(&scratch, &quorum[0].1));
        let mut cluster = Cluster {
            brokers: Vec::new(),
            controllers: Vec::new(),
            zookeeper,
            quorum,
            settings: self,
            scratch,
        };
        for id in FIRST_CONTROLLER..FIRST_CONTROLLER + controllers {
            let mut controller = cluster.install(id);
            controller.spawn();
            cluster.controllers.push(controller);
        }
        cluster.add_brokers(count);
        cluster
    }
}

fn start_zookeeper(scratch: &Scratch, port: &Port) -> Process {
    let config = scratch.path().join("zookeeper.properties");
    let (host, port) = split_address(port.address());
    let properties = [
        ("dataDir", scratch.path().join("zookeeper").display().to_string()),
        ("clientPortAddress", host.to_owned()),
        ("clientPort", port.to_string()),
        ("admin.enableServer", "false".to_owned()),
        ("forceSync", "no".to_owned()),
    ];
    write_properties(&config, &properties);
    let mut command = Release::V2_8.java(&LIGHT_JVM, "info");
    command.arg("org.apache.zookeeper.server.ZooKeeperServerMain").arg(config);
    let mut process = Process::spawn(&mut command, scratch.path().join("zookeeper.log"));
    process.wait_for_line("binding to port");
    process
}

/// A running cluster. Brokers are numbered from 1, and on KRaft broker 1 is the controller by default.
pub struct Cluster {
    brokers: Vec<Broker>,
    zookeeper: Option<Process>,
    controllers: Vec<Broker>,
    /// Where each controller, or ZooKeeper, listens.
    quorum: Vec<(i32, Port)>,
    settings: ClusterBuilder,
    // Last, so that the logs are still there when the processes are dropped.
    scratch: Scratch,
}

impl Cluster {
    /// Describes a cluster of one's own, for whoever stops brokers or changes their settings.
    pub fn builder(release: Release) -> ClusterBuilder {
        let builder = ClusterBuilder {
            release,
            broker_count: 1,
            controller_count: 0,
            properties: Vec::new(),
            broker_properties: Vec::new(),
            listeners: Vec::new(),
            relayed_listener: None,
            jvm_flags: Vec::new(),
            base_dir: env::temp_dir(),
        };
        let with_default = |builder: ClusterBuilder, (key, value)| builder.property(key, value);
        DEFAULTS.into_iter().fold(builder.jvm_flags(&LIGHT_JVM), with_default)
    }

    /// The single broker of `release` that all tests share. Each keeps to its own topics.
    pub fn shared(release: Release) -> SharedCluster {
        static CLUSTERS: [OnceLock<Cluster>; 3] = [const { OnceLock::new() }; 3];
        SharedCluster(CLUSTERS[release as usize].get_or_init(|| Self::builder(release).start()))
    }

    /// Three shared brokers of the latest release. Tests may move leaders, but stop no broker.
    pub fn shared_trio() -> SharedCluster {
        static CLUSTER: OnceLock<Cluster> = OnceLock::new();
        SharedCluster(CLUSTER.get_or_init(|| Self::builder(Release::LATEST).brokers(3).start()))
    }

    /// The address of broker 1.
    pub fn address(&self) -> &str {
        self.broker(1).address()
    }

    /// A new stock client of this cluster.
    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    /// All brokers, running or not.
    pub fn brokers(&self) -> &[Broker] {
        &self.brokers
    }

    /// The broker with this ID.
    pub fn broker(&self, id: i32) -> &Broker {
        &self.brokers[id as usize - 1]
    }

    /// The broker or controller with this ID, to stop or start it.
    pub fn broker_mut(&mut self, id: i32) -> &mut Broker {
        let mut all = self.brokers.iter_mut().chain(&mut self.controllers);
        all.find(|broker| broker.id == id).expect("the cluster has that ID")
    }

    /// The addresses of the controllers, with commas between them.
    pub fn controller_addresses(&self) -> String {
        self.quorum.iter().map(|(_, port)| port.address()).collect::<Vec<_>>().join(",")
    }

    /// The names of its listeners for clients and brokers.
    pub fn listener_names(&self) -> impl Iterator<Item = &str> {
        ["PLAINTEXT"]
            .into_iter()
            .chain(self.settings.listeners.iter().map(|(name, _)| name.as_str()))
    }

    /// Starts the brokers and controllers that are down, all at once.
    pub fn start_all(&mut self) {
        let all = self.controllers.iter_mut().chain(&mut self.brokers);
        let mut down: Vec<_> = all.filter(|broker| broker.process.is_none()).collect();
        down.iter_mut().for_each(|broker| broker.spawn());
        down.into_iter().for_each(Broker::wait_until_started);
    }

    /// Gives a broker that is down an empty disk.
    pub fn replace_disk(&self, id: i32) {
        fs::remove_dir_all(self.broker(id).data_dir()).expect("remove a broker's data");
        self.format(self.broker(id));
    }

    /// Starts one more broker and returns its ID.
    pub fn add_broker(&mut self) -> i32 {
        self.add_brokers(1);
        self.brokers.len() as i32
    }

    fn add_brokers(&mut self, count: usize) {
        let first = self.brokers.len();
        for index in first..first + count {
            let mut broker = self.install(index as i32 + 1);
            broker.relay =
                self.settings.relayed_listener.as_ref().map(|name| broker.start_relay(name));
            broker.spawn();
            self.brokers.push(broker);
        }
        self.brokers[first..].iter_mut().for_each(Broker::wait_until_started);
        let client = self.client();
        let newest = self.brokers[first..].iter().map(Broker::id);
        let all_known = |live: &Vec<i32>| newest.clone().all(|id| live.contains(&id));
        wait_for("the brokers to join", || client.live_brokers(), all_known);
    }

    /// Writes a broker's configuration and formats its storage.
    fn install(&self, id: i32) -> Broker {
        let broker = Broker {
            process: None,
            relay: None,
            id,
            port: Port::reserve(),
            listeners: self
                .settings
                .listeners
                .iter()
                .map(|(name, _)| (name.clone(), Port::reserve()))
                .collect(),
            home: self.scratch.path().join(format!("broker-{id}")),
            release: self.settings.release,
            jvm_flags: self.settings.jvm_flags.clone(),
        };
        fs::create_dir(&broker.home).expect("create a broker's directory");
        let mut properties = self.identity(&broker);
        let shared = self.settings.properties.iter();
        properties.extend(shared.map(|(key, value)| (key.as_str(), value.clone())));
        let own = self.settings.broker_properties.iter().filter(|(owner, ..)| *owner == id);
        properties.extend(own.map(|(_, key, value)| (key.as_str(), value.clone())));
        write_properties(&broker.config_path(), &properties);
        if self.zookeeper.is_none() {
            self.format(&broker);
        }
        broker
    }

    fn format(&self, broker: &Broker) {
        let arguments =
            ["kafka.tools.StorageTool", "format", "--cluster-id", &self.id(), "--config"];
        run(broker.release.java(&LIGHT_JVM, "warn").args(arguments).arg(broker.config_path()))
            .success();
    }

    /// The properties that make a broker itself and a member of this cluster.
    fn identity(&self, broker: &Broker) -> Vec<(&'static str, String)> {
        let mut listeners = format!("PLAINTEXT://{}", broker.address());
        let mut protocols = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT".to_owned();
        for (name, protocol) in &self.settings.listeners {
            listeners += &format!(",{name}://{}", broker.listener(name));
            protocols += &format!(",{name}:{protocol}");
        }
        let mut properties = vec![
            ("listener.security.protocol.map", protocols),
            ("broker.id", broker.id.to_string()),
            ("log.dirs", broker.data_dir().display().to_string()),
            ("advertised.listeners", listeners.clone()),
        ];
        if self.zookeeper.is_some() {
            properties.push(("zookeeper.connect", self.controller_addresses()));
        } else {
            let mut roles = "broker".to_owned();
            match self.quorum.iter().find(|(id, _)| *id == broker.id) {
                Some((FIRST_CONTROLLER.., port)) => {
                    (roles, listeners) =
                        ("controller".into(), format!("CONTROLLER://{}", port.address()));
                    properties.retain(|(key, _)| *key != "advertised.listeners");
                }
                Some((_, port)) => {
                    roles += ",controller";
                    listeners += &format!(",CONTROLLER://{}", port.address());
                }
                None => {}
            }
            let voters: Vec<_> =
                self.quorum.iter().map(|(id, port)| format!("{id}@{}", port.address())).collect();
            properties.push(("process.roles", roles));
            properties.push(("controller.listener.names", "CONTROLLER".to_owned()));
            properties.push(("controller.quorum.voters", voters.join(",")));
        }
        properties.push(("listeners", listeners));
        properties
    }

    /// A KRaft cluster ID, 16 bytes in Base64, which the reserved port makes unique.
    fn id(&self) -> String {
        format!("kmirror-harness-{:05}A", split_address(self.quorum[0].1.address()).1)
    }
}

/// A test's handle on a shared [`Cluster`]. It shows the broker's log if that test fails.
pub struct SharedCluster(&'static Cluster);

impl Deref for SharedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.0
    }
}

impl Drop for SharedCluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.brokers
                .iter()
                .flat_map(|broker| &broker.process)
                .for_each(Process::print_log_tail);
        }
    }
}

/// One stock broker. It keeps its address and data across restarts.
pub struct Broker {
    process: Option<Process>,
    relay: Option<Relay>,
    id: i32,
    port: Port,
    listeners: Vec<(String, Port)>,
    home: PathBuf,
    release: Release,
    jvm_flags: Vec<String>,
}

impl Broker {
    /// Its ID in the cluster.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        self.port.address()
    }

    /// The address of one of its further listeners.
    pub fn listener(&self, name: &str) -> &str {
        let found = self.listeners.iter().find(|(known, _)| known == name);
        found.expect("the cluster was built with that listener").1.address()
    }

    /// The link to its [`ClusterBuilder::relayed_listener`].
    pub fn relay(&self) -> &Relay {
        self.relay.as_ref().expect("the cluster was built with a relayed listener")
    }

    /// Starts a link to one of its further listeners, which it advertises from its next start on.
    pub fn start_relay(&self, listener: &str) -> Relay {
        let relay = Relay::start(self.listener(listener));
        let mut config = fs::read_to_string(self.config_path()).expect("read a broker's settings");
        config += &format!("advertised.listeners=PLAINTEXT://{}", self.address());
        for (name, port) in &self.listeners {
            let address = if name == listener { relay.address() } else { port.address() };
            config += &format!(",{name}://{address}");
        }
        fs::write(self.config_path(), config + "\n").expect("write a broker's settings");
        relay
    }

    /// The ID of its JVM.
    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the broker is running").pid()
    }

    /// Its `log.dirs`.
    pub fn data_dir(&self) -> PathBuf {
        self.home.join("data")
    }

    /// The directory of one of its replicas.
    pub fn partition_dir(&self, topic: &str, partition: i32) -> PathBuf {
        self.data_dir().join(format!("{topic}-{partition}"))
    }

    /// Starts it again after [`Self::stop`] or [`Self::kill`].
    pub fn start(&mut self) {
        self.spawn();
        self.wait_until_started();
    }

    /// Shuts it down in good order.
    pub fn stop(&mut self) {
        self.end(Signal::TERM);
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        self.end(Signal::KILL);
    }

    /// Waits until a signal has ended it.
    pub fn wait_for_end(&mut self) {
        let mut process = self.process.take().expect("the broker was running");
        wait_until("the broker to end", || !process.is_running());
    }

    /// Sends a signal that it survives, such as SIGSTOP.
    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().expect("the broker is running").signal(signal);
    }

    /// What it has logged since its last start.
    pub fn log(&self) -> String {
        self.process.as_ref().expect("the broker is running").log()
    }

    fn end(&mut self, signal: Signal) {
        self.process.take().expect("the broker is running").stop(signal);
    }

    fn config_path(&self) -> PathBuf {
        self.home.join("server.properties")
    }

    fn spawn(&mut self) {
        assert!(self.process.is_none(), "broker {} is already running", self.id);
        let mut command = self.release.java(&self.jvm_flags, "info");
        command.arg("kafka.Kafka").arg(self.config_path());
        self.process = Some(Process::spawn(&mut command, self.home.join("server.log")));
    }

    fn wait_until_started(&mut self) {
        let text = match self.release {
            Release::V2_8 => format!("[KafkaServer id={}] started", self.id),
            Release::V3_9 | Release::V4_4 => "Kafka Server started".to_owned(),
        };
        self.process.as_mut().expect("the broker was spawned").wait_for_line(&text);
    }
}
