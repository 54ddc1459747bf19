//! What people need to know of a certificate.

use x509_parser::prelude::{FromDer, X509Certificate};

/// A certificate that expires within this, 30 days, gets a warning.
pub const WARNING_SECONDS: i64 = 30 * 24 * 3600;

/// When the certificate expires, in seconds since 1970.
pub fn expiry(der: &[u8]) -> Option<i64> {
    Some(X509Certificate::from_der(der).ok()?.1.validity().not_after.timestamp())
}

/// A time in seconds since 1970, as certificates show it.
pub fn date(seconds: i64) -> String {
    x509_parser::time::ASN1Time::from_timestamp(seconds)
        .map_or_else(|_| "an unknown date".into(), |time| time.to_string())
}
