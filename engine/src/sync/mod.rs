//! Brings the destination's metadata in line with the source's. Each plan is a pure function.

pub mod topics;
