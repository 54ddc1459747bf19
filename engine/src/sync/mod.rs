//! Brings the destination's metadata in line with the source's: read the source, then a pure plan.

pub mod acls;
pub mod groups;
pub mod survey;
pub mod topics;
