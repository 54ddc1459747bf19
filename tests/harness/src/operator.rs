//! The commands that an operator gives a running node.

use serde::de::DeserializeOwned;

use crate::process::write_properties;
use crate::{Listing, Node, Outcome, Report, Scratch, Settings, Status, Verdict, wait_for};

impl Node {
    /// Like [`Self::command`], with the arguments in one line and spaces between them.
    pub fn ask(&self, line: &str) -> Outcome {
        self.command(&line.split_whitespace().collect::<Vec<_>>())
    }

    /// Runs a command line that must succeed, and returns what it reports.
    #[track_caller]
    pub fn change(&self, line: &str) -> Report {
        self.ask_for_json(line)
    }

    /// Like [`Self::change`], but returns how a command has ended that did not succeed.
    pub fn try_change(&self, line: &str) -> Result<Report, Outcome> {
        self.try_for_json(line)
    }

    /// Runs `create` with `arguments` and a `--mirror-config` file that holds `config`.
    pub fn create(&self, arguments: &[&str], config: Settings) -> Outcome {
        let scratch = Scratch::create();
        let path = scratch.path().join("mirror.properties");
        write_properties(&path, config);
        let path = path.to_str().expect("the path is UTF-8");
        self.command(&[&["create", "--mirror-config", path], arguments].concat())
    }

    /// Creates a mirror of the cluster at `address`, with no topics.
    #[track_caller]
    pub fn create_mirror(&self, name: &str, address: &str) {
        self.create(&["--mirror", name], &[("bootstrap.servers", address)]).success();
    }

    /// The rows of `kmirror list --json`.
    pub fn list(&self) -> Vec<Listing> {
        self.ask_for_json("list")
    }

    /// The rows of `kmirror describe --json`.
    pub fn describe(&self) -> Vec<Status> {
        self.ask_for_json("describe")
    }

    /// Like [`Self::describe`], for a node that may not answer.
    pub fn try_describe(&self) -> Result<Vec<Status>, Outcome> {
        self.try_for_json("describe")
    }

    /// The rows of `kmirror verify ARGUMENTS --json`, whose exit status must agree with them.
    #[track_caller]
    pub fn verify(&self, arguments: &str) -> Vec<Verdict> {
        let outcome = self.ask(&format!("verify {arguments} --json"));
        let rows: Vec<Verdict> = serde_json::from_str(&outcome.stdout)
            .unwrap_or_else(|error| panic!("{error} in {outcome:#?}"));
        let is_good = rows.iter().all(|row| ["SAME", "EMPTY"].contains(&&*row.verdict));
        assert_eq!(outcome.code, Some(i32::from(!is_good)), "{outcome:#?}");
        rows
    }

    /// Waits until some row satisfies `accept`, and returns that row.
    #[track_caller]
    pub fn wait_for_row(&self, what: &str, accept: impl Fn(&Status) -> bool) -> Status {
        let rows = wait_for(what, || self.describe(), |rows| rows.iter().any(&accept));
        rows.into_iter().find(accept).expect("a row was accepted")
    }

    /// Waits until a partition's row satisfies `accept`, and returns that row.
    #[track_caller]
    pub fn wait_for_status(
        &self,
        topic: &str,
        partition: i32,
        accept: impl Fn(&Status) -> bool,
    ) -> Status {
        self.wait_for_row(&format!("the expected status of {topic}-{partition}"), |row| {
            row.topic.as_deref() == Some(topic) && row.partition == Some(partition) && accept(row)
        })
    }

    /// Waits until the copy of a partition ends exactly at `offset`.
    #[track_caller]
    pub fn wait_for_offset(&self, topic: &str, partition: i32, offset: i64) -> Status {
        self.wait_for_status(topic, partition, |row| row.destination_offset == Some(offset))
    }

    /// Waits until a partition is in `state`.
    #[track_caller]
    pub fn wait_for_state(&self, topic: &str, partition: i32, state: &str) -> Status {
        self.wait_for_status(topic, partition, |row| row.is(state))
    }

    #[track_caller]
    fn ask_for_json<T: DeserializeOwned>(&self, line: &str) -> T {
        match self.try_for_json(line) {
            Ok(answer) => answer,
            Err(Outcome { stdout, stderr, .. }) => panic!("`{line}` failed:\n{stdout}\n{stderr}"),
        }
    }

    fn try_for_json<T: DeserializeOwned>(&self, line: &str) -> Result<T, Outcome> {
        let outcome = self.ask(&format!("{line} --json"));
        if outcome.code != Some(0) {
            return Err(outcome);
        }
        let json = outcome.stdout;
        Ok(serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error} in {json}")))
    }
}
