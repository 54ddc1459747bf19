//! A long link, which the harness's relay imitates.

use std::fmt::{self, Display};
use std::time::Duration;

use crate::figure::MIB;

#[derive(Clone, Copy)]
pub struct Link {
    pub round_trip: Duration,
    /// For each direction of each connection.
    pub window_bytes: usize,
}

impl Link {
    /// The most that one connection can carry.
    pub fn mib_per_second_max(self) -> f64 {
        self.window_bytes as f64 / MIB / self.round_trip.as_secs_f64()
    }
}

impl Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (ms, mib) = (self.round_trip.as_millis(), self.window_bytes as f64 / MIB);
        write!(out, "{ms} ms link, {mib} MiB window")
    }
}
