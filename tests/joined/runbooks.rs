//! Runs the commands of `docs/runbooks.md`.

use std::fs;
use std::process::Command;

use kmirror_harness::{Scratch, assert_same_topic, run};

use super::*;
use crate::fixtures::{BINARY, numbered, runbook};

const TOPIC: &str = "orders";

struct Operator<'a> {
    clusters: [(&'static str, &'a Cluster); 2],
    files: Scratch,
    node: Option<Node>,
}

impl<'a> Operator<'a> {
    fn new(east: &'a Cluster, west: &'a Cluster) -> Self {
        let (clusters, files) = ([("east", east), ("west", west)], Scratch::create());
        for (name, kafka) in clusters {
            let node = format!(
                "node.id={NODE}\ncontroller.quorum.bootstrap.servers={}\nlisteners=PLAINTEXT://127.0.0.1:0\n",
                kafka.controller_addresses()
            );
            fs::write(files.path().join(format!("{name}-node.properties")), node).unwrap();
            fs::write(
                files.path().join(format!("{name}.properties")),
                format!("bootstrap.servers={}\n", kafka.address()),
            )
            .unwrap();
        }
        Self { clusters, files, node: None }
    }

    /// Types the commands under `heading`, and returns the first that fails.
    fn follow(&mut self, heading: &str) -> Option<String> {
        for line in runbook(heading) {
            let mut command = Command::new(BINARY);
            command
                .current_dir(self.files.path())
                .args(line.split(' ').map(|word| word.trim_matches('\'')));
            if let Some(file) = line.strip_prefix("run --config ") {
                self.stop();
                let (_, kafka) = self
                    .clusters
                    .iter()
                    .find(|(name, _)| file == format!("{name}-node.properties"))
                    .unwrap();
                self.node = Some(guest(kafka, NODE).start());
                continue;
            } else if !line.starts_with("check") {
                command.args(["--bootstrap-server", self.node.as_ref().unwrap().address()]);
            }
            let outcome = run(&mut command);
            if outcome.code != Some(0) {
                return Some(format!("{line}: {}{}", outcome.stdout, outcome.stderr));
            }
        }
        None
    }

    fn stop(&mut self) {
        self.node.take().iter_mut().for_each(Node::stop);
    }
}

#[test]
fn the_runbooks_fail_over_fail_back_and_migrate() {
    let (east, west) = (Site::take(), cluster(Release::LATEST, 1).start());
    let (a, b) = (east.client(), west.client());
    a.create_topic_on(TOPIC, &[&STOCK], &[]);
    a.producer(&[]).send(TOPIC, 0, numbered(10));
    let mut operator = Operator::new(&east, &west);
    assert_eq!(operator.follow("Start mirroring"), None);
    operator.node.as_ref().unwrap().wait_for_offset(TOPIC, 0, 10);
    assert!(operator.follow("Rehearse a failover").unwrap().contains("has nothing to clone"));
    assert_eq!(operator.follow("The source is lost"), None);
    a.producer(&[]).send(TOPIC, 0, ["only on east"]);
    b.producer(&[]).send(TOPIC, 0, numbered(5));
    assert_eq!(operator.follow("Fail back"), None);
    assert_same_topic(&b, &a, TOPIC);
    operator.stop();

    // This is what MirrorMaker 2 leaves behind: the same name, other offsets, and no record of a mirror.
    [TOPIC, "__mirror_state"].into_iter().for_each(|topic| b.delete_topic(topic));
    a.delete_topic("__mirror_state");
    b.create_topic(TOPIC, 1, &[]);
    b.producer(&[]).send(TOPIC, 0, numbered(20));
    a.commit("readers-of-runbook", TOPIC, 3);
    b.commit("readers-of-runbook", TOPIC, 18);
    assert!(operator.follow("Start mirroring").unwrap().contains("MirrorMaker 2"));
    assert_eq!(operator.follow("Migrate for good"), None);
    operator.stop();
    assert_same_topic(&a, &b, TOPIC);
    assert_eq!(b.committed("readers-of-runbook", TOPIC), Some(3));
    wait_for("the node to be unregistered", || registered_brokers(&west), |ids| *ids == [1]);
}
