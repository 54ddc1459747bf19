//! The client's TLS handshake, and what each of its failures means to an operator.

use std::sync::Arc;
use std::time::Duration;

use kmirror_io::Stream;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription as Alert, CertificateError, ClientConfig, ClientConnection, Error};

use super::Cause;
use crate::security::certificate::date;

const NOT_TLS: &str = "the port does not seem to speak TLS; check the port, or set security.protocol to PLAINTEXT or SASL_PLAINTEXT";
pub(super) const CLIENT_CERTIFICATE: &str = "the server may want a client certificate, or refuse this one; \
    set ssl.keystore.location to a store with a valid one from a CA that the server trusts";
const NAME_FIX: &str = "connect by a name that it has, reissue it, or set ssl.endpoint.identification.algorithm to nothing";

pub(super) async fn start(
    stream: &mut Stream,
    config: Arc<ClientConfig>,
    host: &str,
    timeout: Duration,
) -> Result<(), Cause> {
    let name = ServerName::try_from(host.to_owned());
    let name = name.map_err(|_| Cause::Tls("no certificate can have this host name".into()))?;
    let connection =
        ClientConnection::new(config, name).map_err(|error| Cause::Tls(explain(&error)))?;
    stream.start_tls(connection).await.map_err(|error| match Cause::from_io(error, timeout) {
        Cause::Closed => Cause::Tls(format!("the server hung up in the handshake: {NOT_TLS}")),
        cause => cause,
    })
}

pub(super) fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(fault) => {
            format!("the server's certificate {}", explain_certificate(fault))
        }
        Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::CertificateRequired
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::UnknownCA),
        ) => {
            format!("{alert:?}: {CLIENT_CERTIFICATE}")
        }
        Error::AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion)
        | Error::PeerIncompatible(_) => {
            format!(
                "{error}; check ssl.enabled.protocols and ssl.cipher.suites on both sides, and whether the server wants a client certificate"
            )
        }
        Error::InvalidMessage(_) => NOT_TLS.into(),
        other => other.to_string(),
    }
}

fn explain_certificate(fault: &CertificateError) -> String {
    // rustls passes some of webpki's errors on without a type that can be matched.
    let is = |name| format!("{fault:?}").contains(name);
    match fault {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is from an unknown CA; add the CA's certificate to the store in ssl.truststore.location".into()
        }
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired on {}; renew it, or correct this machine's clock", date(not_after.as_secs() as i64))
        }
        CertificateError::Expired => "has expired; renew it".into(),
CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}; check this machine's clock", date(not_before.as_secs() as i64))
        }
        CertificateError::NotValidForNameContext { presented, .. } if presented.is_empty() => {
            "has no subject alternative name, and a host name in the CN does not count; reissue it, \
             or set ssl.endpoint.identification.algorithm to nothing".into()
        }
        CertificateError::NotValidForNameContext { expected, presented } => format!(
            "is not for the host name {}, but for {}; {NAME_FIX}",
            expected.to_str(),
            presented.join(", ").replace('"', "").escape_debug()
        ),
        _ if is("UnsupportedCertVersion") => "is of X.509 version 1; reissue it with a subject alternative name".into(),
        _ if is("CaUsedAsEndEntity") => "is marked as a CA's; reissue it with basicConstraints=CA:false".into(),
        other => format!("cannot be used ({other}); reissue it"),
    }
}
