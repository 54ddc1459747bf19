//! The command line, defined once.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use jiff::{SignedDuration, Timestamp};
use kmirror_engine::{Address, NodeConfig, Pattern, StartFrom};

/// Keeps an exact copy of Kafka topics, and serves it to Kafka's clients.
#[derive(Parser)]
#[command(name = "kmirror", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Mirror, verify and fail over between two nodes in this process; it needs nothing installed
    Demo,
    /// Run a node until SIGTERM or Ctrl-C
    Run(Run),
    /// Try a mirror's settings on every source broker, and say what to fix; it needs no node
    Check(Check),
    /// Create a mirror of a source cluster, with no topics yet
    Create(Create),
    /// Change a mirror's settings while it runs
    Alter(Alter),
    /// Mirror the source's topics that match, now and later; this is also failback
    Add(Add),
    /// Stop copying for now; the topics stay read-only
    Pause(Scope),
    /// Go on copying after a pause
    Resume(Scope),
    /// Start FAILED partitions again, and repair damaged ones
    Recover(Recover),
    /// Stop mirroring and take writes; it needs no source
    #[command(visible_alias = "remove")]
    Failover(Failover),
    /// Fail over once the copy is complete and the source is quiet, or change nothing
    Promote(Promote),
    /// Forget a mirror whose topics are all STOPPED; their data stays
    Delete(Subject),
    /// List the mirrors
    List(Target),
    /// Show how far each partition is, and what holds it up
    Describe(Describe),
    /// Say whether a failover could be done now; the exit status is 1 if not
    Ready(Ready),
    /// Compare the copy with the source while mirroring goes on, and name the first difference
    Verify(Verify),
    /// Make a failed-over copy of a running standalone node for a drill; run it on the node's machine
    Clone(CloneNode),
    /// Manage who can log in with a password; it works on the data directory, running or not
    #[command(subcommand)]
    User(User),
    /// Hand a stopped node's topics, groups, ACLs and users to stock Kafka 3.9 to 4.4, for good
    Export(Export),
    /// Print segment and index files as kafka-dump-log does
    DumpLog(DumpLog),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    ManPages {
        /// Where to
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("mirror").args(["source", "mirror_config"]).multiple(true))]
pub struct Run {
    /// Mirror this Kafka cluster, as the mirror `default`
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub source: Vec<Address>,
    /// Only these topics: names or regular expressions, separated by commas [default: all]
    #[arg(long, visible_alias = "topics", value_name = "PATTERN", requires = "mirror")]
    pub topic: Option<Pattern>,
    /// Settings for the source; a Java client's file will do
    #[arg(long, value_name = "FILE")]
    pub mirror_config: Option<PathBuf>,
    #[command(flatten)]
    pub home: Home,
    /// Where clients connect or, on a joined node, only admin calls [default: 127.0.0.1:9192]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Set one of the node's keys; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = key_value)]
    pub overrides: Vec<(String, String)>,
    /// How the log on standard error is written; each event is one line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// The least important events that are logged
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

// Which node a command on its own machine means.
#[derive(Args)]
pub struct Home {
    /// The node's settings, as a .properties file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the copy is kept [default: ./kmirror-data]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<String>,
}

#[derive(Subcommand)]
pub enum User {
    /// Add a user, or set a new password
    Add {
        /// The name; ACLs spell it User:NAME
        name: String,
        /// A file that holds the password [default: standard input]
        #[arg(long, value_name = "FILE")]
        password_file: Option<PathBuf>,
        #[command(flatten)]
        home: Home,
    },
    /// Remove a user
    Remove {
        /// The name
        name: String,
        #[command(flatten)]
        home: Home,
    },
    /// List the users
    List {
        #[command(flatten)]
        home: Home,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct Check {
    /// Settings for the source, `bootstrap.servers` at least; a Java client's file will do
    #[arg(long, value_name = "FILE", required_unless_present = "config")]
    pub mirror_config: Option<PathBuf>,
    /// Settings of a node; if it joins a Kafka cluster, that is tried too
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Try the rights on these topics only [default: all that the source lists]
    #[arg(long, visible_alias = "topics", value_name = "PATTERN")]
    pub topic: Option<Pattern>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

// How to reach a node, and how to print its answer. Clap would show a doc comment here as help.
#[derive(Args)]
#[command(next_display_order = 100)]
pub struct Target {
    /// The node's address
    #[arg(long, value_name = "HOST:PORT", default_value = NodeConfig::DEFAULT_LISTENER)]
    pub bootstrap_server: Address,
    /// Settings for the connection to the node; a Java client's file will do
    #[arg(long, value_name = "FILE")]
    pub command_config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

// What every command takes that changes something.
#[derive(Args)]
pub struct Change {
    /// Say what would happen, and change nothing
    #[arg(long, display_order = 99)]
    pub dry_run: bool,
    #[command(flatten)]
    pub target: Target,
}

// The mirror that is changed.
#[derive(Args)]
pub struct Subject {
    /// The mirror's name
    #[arg(long, value_name = "NAME", display_order = 0)]
    pub mirror: String,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Args)]
pub struct Create {
    /// Settings for the source, `bootstrap.servers` at least; a Java client's file will do
    #[arg(long, value_name = "FILE")]
    pub mirror_config: PathBuf,
    #[command(flatten)]
    pub subject: Subject,
}

#[derive(Args)]
#[command(group = ArgGroup::new("keys").args(["set", "delete"]).multiple(true).required(true))]
pub struct Alter {
    /// The mirror's name; leave it out to set mirror.replication.throttled.rate
    #[arg(long, value_name = "NAME")]
    pub mirror: Option<String>,
    /// The topics to set mirror.replication.throttled.replicas for [default: all]
    #[arg(long, visible_alias = "topics", value_name = "PATTERN", requires = "mirror")]
    pub topic: Option<Pattern>,
    /// Set a key; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    pub set: Vec<(String, String)>,
    /// Put a key back to its default; may be repeated
    #[arg(long, value_name = "KEY")]
    pub delete: Vec<String>,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Args)]
pub struct Add {
    /// The topics: names or regular expressions, separated by commas
    #[arg(long, visible_alias = "topics", value_name = "PATTERN")]
    pub topic: Pattern,
    /// Leave these topics out
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Option<Pattern>,
    /// Where the topics that exist now start: earliest, latest, or a time in RFC 3339 or in
    /// milliseconds since 1970
    #[arg(long, value_name = "START", default_value = "earliest", value_parser = start)]
    pub from: StartFrom,
    /// Cut local records that are in the way; they are saved first
    #[arg(long)]
    pub truncate: bool,
    #[command(flatten)]
    pub subject: Subject,
}

// Some topics of a mirror, or by default all.
#[derive(Args)]
pub struct Scope {
    /// Only these topics: names or regular expressions, separated by commas
    #[arg(long, visible_alias = "topics", value_name = "PATTERN")]
    pub topic: Option<Pattern>,
    #[command(flatten)]
    pub subject: Subject,
}

#[derive(Args)]
pub struct Recover {
    /// Cut local records that the source no longer has; they are saved first
    #[arg(long)]
    pub truncate: bool,
    #[command(flatten)]
    pub scope: Scope,
}

// A failover is hard to take back, so it never means all topics by default.
#[derive(Args)]
#[command(group = ArgGroup::new("which").args(["topic", "all"]).required(true))]
pub struct Cutover {
    /// Every topic of the mirror, which then looks for no new ones
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args)]
pub struct Failover {
    /// Commit the newest group offsets that were read, even if work that they cover was not copied
    #[arg(long, value_name = "WHICH")]
    pub offsets: Option<Offsets>,
    #[command(flatten)]
    pub cutover: Cutover,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Offsets {
    // The last that were read from the source.
    Latest,
}

#[derive(Args)]
pub struct Promote {
    /// For how long the source must have taken no writes
    #[arg(long = "quiet-period", value_name = "DURATION", default_value = "5s", value_parser = millis)]
    pub quiet_period_ms: u64,
    /// After how long to give up
    #[arg(long = "timeout", value_name = "DURATION", default_value = "60s", value_parser = millis)]
    pub timeout_ms: u64,
    #[command(flatten)]
    pub cutover: Cutover,
}

#[derive(Args)]
pub struct Describe {
    /// Only this mirror
    #[arg(long, value_name = "NAME")]
    pub mirror: Option<String>,
    /// Only partitions that are FAILED or damaged
    #[arg(long)]
    pub failed: bool,
    /// Keep showing the lag, the rate and the time left, until Ctrl-C
    #[arg(long, conflicts_with = "failed")]
    pub watch: bool,
    /// How often --watch asks
    #[arg(long = "interval", value_name = "DURATION", default_value = "2s", value_parser = millis, requires = "watch")]
    pub interval_ms: u64,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Ready {
    /// How old the copy and the group offsets may be
    #[arg(long = "max-rpo", value_name = "DURATION", default_value = "30s", value_parser = millis)]
    pub max_rpo_ms: u64,
    /// Take a warning for a failure
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Verify {
    /// The mirror's name
    #[arg(long, value_name = "NAME")]
    pub mirror: String,
    /// Only these topics: names or regular expressions, separated by commas
    #[arg(long, visible_alias = "topics", value_name = "PATTERN")]
    pub topic: Option<Pattern>,
    /// Read at most this many bytes a second from each side [default: the node's throttled rate]
    #[arg(long, value_name = "BYTES")]
    pub throttle: Option<NonZeroU64>,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct CloneNode {
    /// A new or empty directory; on the node's file system, sealed segments take no space
    #[arg(long, value_name = "DIR")]
    pub to: PathBuf,
    /// Bring back the records that the source has deleted and the node still has
    #[arg(long)]
    pub undelete: bool,
    #[command(flatten)]
    pub change: Change,
}

// An export cannot be taken back, so it never means the default directory.
#[derive(Args)]
#[command(group = ArgGroup::new("node").args(["config", "data_dir"]).multiple(true).required(true))]
pub struct Export {
    #[command(flatten)]
    pub home: Home,
    /// Where Kafka's clients connect [default: the listeners in --config, or 127.0.0.1:9192]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Where Kafka's controller listens [default: 127.0.0.1, and the port after the clients']
    #[arg(long, value_name = "HOST:PORT")]
    pub controller_listen: Option<Address>,
    /// Where other brokers connect, if clients need a login or TLS [default: the port after that]
    #[arg(long, value_name = "HOST:PORT")]
    pub replication_listen: Option<Address>,
    /// Set one of the node's keys, as for `run`; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = key_value)]
    pub overrides: Vec<(String, String)>,
    /// Check everything and say what would happen, but export nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct DumpLog {
    /// .log, .index, .timeindex or .txnindex files, separated by spaces or commas
    #[arg(long, value_name = "FILE", required = true, num_args = 1.., value_delimiter = ',')]
    pub files: Vec<PathBuf>,
    /// Print each record, with its key and value
    #[arg(long)]
    pub print_data_log: bool,
    /// Print each record as one of __mirror_state
    #[arg(long)]
    pub mirror_state_decoder: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

fn start(text: &str) -> Result<StartFrom, &'static str> {
    let date = || u64::try_from(text.parse::<Timestamp>().ok()?.as_millisecond()).ok();
    // Kafka's timestamps are signed.
    let number = || u64::try_from(text.parse::<i64>().ok()?).ok();
    match text {
        "earliest" => Ok(StartFrom::Earliest),
        "latest" => Ok(StartFrom::Latest),
        _ => number().or_else(date).map(StartFrom::Time).ok_or(
            "write earliest, latest, a time with its zone such as 2026-01-31T08:00:00Z, or milliseconds since 1970",
        ),
    }
}

fn millis(text: &str) -> Result<u64, &'static str> {
    let duration = text.parse::<SignedDuration>().ok();
    duration
        .and_then(|duration| u64::try_from(duration.as_millis()).ok())
        .ok_or("write a number and a unit, such as 500ms, 5s, 2m or 1h")
}
