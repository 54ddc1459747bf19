//! The `kmirror` binary against stock Kafka and stock clients. See docs/testing.md.

mod bad_sources;
mod commands;
mod crashes;
mod discovery;
mod disk;
mod fidelity;
mod fixtures;
mod leaders;
mod log_start;
mod old_sources;
mod pace;
mod quotas;
mod serving;
mod startup;
mod transactions;
mod wire_faults;
