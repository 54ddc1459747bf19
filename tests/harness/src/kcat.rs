//! kcat, as a second client that shares no code with the Java one.

use std::fs;
use std::process::Command;

use crate::process::run_briefly;
use crate::{Isolation, Outcome, Scratch, Settings};

/// Runs `kcat -b ADDRESS ARGUMENTS`.
pub fn kcat(address: &str, arguments: &[&str]) -> Outcome {
    run_briefly(Command::new("kcat").args(["-b", address]).args(arguments))
}

/// Reads a whole partition, checking CRCs. Each line has an offset, time, key, value and headers.
pub fn kcat_read(address: &str, topic: &str, partition: i32, isolation: Isolation) -> Vec<String> {
    let partition = partition.to_string();
    let isolation = format!("isolation.level={}", isolation.name());
    let source = ["-C", "-t", topic, "-p", &partition, "-o", "beginning", "-e", "-q"];
    let settings = ["-X", &isolation, "-X", "check.crcs=true", "-X", "fetch.wait.max.ms=10"];
    let format = ["-Z", "-f", "%o %T %K:%k %S:%s [%h]\n"];
    let output = kcat(address, &[&source[..], &settings, &format].concat()).success();
    output.lines().map(str::to_owned).collect()
}

/// Reads `topic` to its end as a member of `group`, and commits. Returns the partition and offset of
/// each record, sorted. `config` holds settings of librdkafka.
pub fn kcat_consume(address: &str, group: &str, topic: &str, config: Settings) -> Vec<(i32, i64)> {
    let mut command = Command::new("kcat");
    command.args(["-b", address, "-G", group, "-e", "-q", "-f", "%p %o\n"]);
    let defaults = [("auto.offset.reset", "earliest"), ("fetch.wait.max.ms", "10")];
    let output = run_briefly(command.args(options(&defaults)).args(options(config)).arg(topic));
    let parse = |line: &str| {
        let (partition, offset) = line.split_once(' ').expect("two numbers");
        (partition.parse().expect("a partition"), offset.parse().expect("an offset"))
    };
    let mut positions: Vec<_> = output.success().lines().map(parse).collect();
    positions.sort_unstable();
    positions
}

fn options(config: Settings) -> Vec<String> {
    config.iter().map(|(key, value)| format!("-X{key}={value}")).collect()
}

/// Writes `values` to a partition. `config` holds settings of librdkafka.
pub fn kcat_write(
    address: &str,
    topic: &str,
    partition: i32,
    values: &[&str],
    config: Settings,
) -> Outcome {
    let scratch = Scratch::create();
    let path = scratch.path().join("values");
    fs::write(&path, values.join("\n") + "\n").expect("write kcat's input");
    let mut command = Command::new("kcat");
    command.args(["-b", address, "-P", "-t", topic, "-p", &partition.to_string()]);
    command.args(options(config));
    run_briefly(command.arg("-l").arg(path))
}
