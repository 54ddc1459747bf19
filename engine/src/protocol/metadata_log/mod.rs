//! The records of a KRaft metadata log, as Kafka 3.9 to 4.4 write them.

mod field;
mod records;
#[cfg(test)]
mod tests;

pub use field::Hidden;
use field::{Field, Flaw, Reader, put_varint};
pub use records::*;

use super::frame::Malformed;

/// The version of the three varints that start each record: this one, the type and its version.
const FRAME_VERSION: usize = 1;
/// Two types from before `BrokerRegistrationChange`, with the same fields as its untagged ones.
const FENCE_BROKER: usize = 7;
const UNFENCE_BROKER: usize = 8;

/// Declares the enum from each record's type number and latest version.
macro_rules! metadata_records {
    ($($name:ident = $kind:literal v $latest:literal,)*) => {
        /// One change to a cluster's metadata.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum MetadataRecord {
            $($name($name),)*
            /// A type that does not concern kmirror.
            Other,
        }

        $(impl From<$name> for MetadataRecord {
            fn from(record: $name) -> Self {
                Self::$name(record)
            }
        })*

        impl MetadataRecord {
            fn read(kind: usize, body: &mut Reader<'_>) -> Result<Self, Flaw> {
                match kind {
                    $($kind => read_up_to($latest, body).map(Self::$name),)*
                    FENCE_BROKER | UNFENCE_BROKER => {
                        let fenced = Some(kind == FENCE_BROKER);
                        Ok(BrokerRegistrationChange { fenced, ..read_up_to(0, body)? }.into())
                    }
                    _ => Ok(Self::Other),
                }
            }

            /// The value of a record in the log, at its latest version. `Other` is a NoOpRecord.
            pub fn encode(&self) -> Vec<u8> {
                match self {
                    $(Self::$name(record) => framed($kind, $latest, record),)*
                    Self::Other => framed(20, 0, &EndTransaction {}),
                }
            }
        }
    };
}

metadata_records! {
    RegisterBroker = 0 v 4,
    UnregisterBroker = 1 v 0,
    Topic = 2 v 0,
    Partition = 3 v 2,
    Config = 4 v 0,
    PartitionChange = 5 v 2,
    RemoveTopic = 9 v 0,
    UserScramCredential = 11 v 0,
    FeatureLevel = 12 v 0,
    ProducerIds = 15 v 0,
    BrokerRegistrationChange = 17 v 3,
    AccessControlEntry = 18 v 0,
    RemoveAccessControlEntry = 19 v 0,
    RemoveUserScramCredential = 22 v 0,
    BeginTransaction = 23 v 0,
    EndTransaction = 24 v 0,
    AbortTransaction = 25 v 0,
    ClearElr = 28 v 0,
}

impl MetadataRecord {
    /// From the value of a record in the log or in a snapshot. Control batches hold no such records.
    pub fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader { rest: value, version: 0 };
        let (Ok(FRAME_VERSION), Ok(kind), Ok(version)) =
            (reader.varint(), reader.varint(), reader.varint())
        else {
            return Err(Malformed("a metadata record does not start as Kafka's do".into()));
        };
        Self::read(kind, &mut Reader { version, ..reader }).map_err(|flaw| {
            Malformed(format!("cannot read version {version} of metadata record {kind}: {flaw}"))
        })
    }
}

/// A later version can have new fields anywhere, so to read it as an earlier one would be a guess.
fn read_up_to<T: Field>(latest: usize, body: &mut Reader<'_>) -> Result<T, Flaw> {
    if body.version > latest {
        return Err("it is newer than this release of kmirror");
    }
    T::read(body)
}

fn framed(kind: usize, version: usize, body: &impl Field) -> Vec<u8> {
    let mut out = Vec::new();
    for number in [FRAME_VERSION, kind, version] {
        put_varint(&mut out, number);
    }
    body.write(&mut out);
    out
}
