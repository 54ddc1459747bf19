//! Brings the destination's metadata in line with the source's: read the source, then a pure plan.

pub mod acls;
pub mod groups;
mod peer;
pub mod survey;
pub mod topics;
