//! The fault run at its shortest: there and back again. `tests/fault-run` is the long one.

use std::time::Duration;

use kmirror_faults::{Mode, Plan};

use crate::fixtures::BINARY;

fn assert_nothing_is_lost(mode: Mode, seed: u64) {
    let plan = Plan { binary: BINARY.into(), mode, seed, duration: Duration::ZERO, brokers: 2 };
    let counts = plan.carry_out();
    println!("{counts}");
    assert_eq!((counts.failovers.values().sum::<u64>(), counts.failbacks), (2, 2));
    assert!(counts.faults.len() >= 10);
    assert!(counts.committed > 0 && counts.aborted > 0 && counts.refused > 0);
    assert!(counts.read > counts.acknowledged && counts.sightings > 0);
}

#[test]
fn a_standalone_copy_stays_right_under_faults_through_failover_and_failback() {
    assert_nothing_is_lost(Mode::Standalone, 1);
}

#[test]
fn a_joined_copy_stays_right_under_faults_through_failover_and_failback() {
    assert_nothing_is_lost(Mode::Joined, 2);
}
