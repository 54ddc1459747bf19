//! Kafka's wire protocol, as far as kafka-protocol does not cover it, and kmirror's admin calls.

pub mod admin;
mod fetch_encoder;
pub mod fetch_parser;
pub mod frame;
pub mod metadata_log;

pub use fetch_encoder::encode_fetch_response;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// From this version on, Fetch has compact lengths and tagged fields, and checks the last epoch.
pub const FETCH_FLEXIBLE: i16 = 12;
/// From this version on, Fetch names topics by their IDs.
pub const FETCH_TOPIC_IDS: i16 = 13;

/// The replica ID of a client that is no replica.
pub const CONSUMER: i32 = -1;
/// In ListOffsets, asks for the end of the log.
pub const LATEST: i64 = -1;
/// In ListOffsets, asks for the start of the log.
pub const EARLIEST: i64 = -2;

/// The topic in which Kafka keeps group offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The longest string that every version of the protocol, and Kafka's stored records, can hold.
pub const STRING_LEN_MAX: usize = i16::MAX as usize;

/// The resource type of a topic, in the calls about settings.
pub const RESOURCE_TOPIC: i8 = 2;
/// The resource type of a broker, in the same calls.
pub const RESOURCE_BROKER: i8 = 4;
/// The source of a setting that the topic itself has.
pub const CONFIG_SOURCE_TOPIC: i8 = 1;

/// `text` as one of kafka-protocol's string types.
pub fn string<S: From<StrBytes>>(text: &str) -> S {
    StrBytes::from_string(text.into()).into()
}

/// An error code as Kafka's documentation spells it, such as `NOT_LEADER_OR_FOLLOWER`.
pub fn error_name(error: ResponseError) -> String {
    if let ResponseError::Unknown(code) = error {
        return format!("error code {code}");
    }
    let mut name = String::new();
    for letter in format!("{error:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}

#[cfg(any(test, feature = "internals"))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;
