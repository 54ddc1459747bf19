//! SASL on a connection, at its start and again before the broker's session ends (KIP-368).

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use kmirror_io::Pool;

use super::credentials::{Loaded, Login};
use super::{Cause, ClientError, Connection};
use crate::config::Mechanism;
use crate::protocol::string;
use crate::security::scram;

/// The share of a session's life after which it is renewed.
const RENEW_AT: f64 = 0.8;
/// Kafka refuses to renew a session more often.
const RENEWAL_SPACING: Duration = Duration::from_secs(1);
const SESSION_LIFE_MAX: Duration = Duration::from_secs(24 * 3600);

/// One run of a mechanism.
pub(super) struct Exchange<'a> {
    connection: &'a mut Connection,
    mechanism: Mechanism,
    pub(super) pool: Pool,
    renew_at: Option<Instant>,
}

impl Connection {
    /// Authenticates, if `loaded` has a login. Returns when to do so again.
    pub(super) async fn log_in(
        &mut self,
        loaded: &Loaded,
        pool: Pool,
    ) -> Result<Option<Instant>, ClientError> {
        let Some((mechanism, login)) = &loaded.login else { return Ok(None) };
        let mut exchange =
            Exchange { connection: self, mechanism: *mechanism, pool, renew_at: None };
        exchange.run(login).await?;
        Ok(exchange.renew_at)
    }
}

impl Exchange<'_> {
    async fn run(&mut self, login: &Login) -> Result<(), ClientError> {
        self.choose_mechanism().await?;
        match login {
            Login::Plain { user, password } => {
                let message = format!("\0{}\0{}", user.expose(), password.expose());
                self.step(message.into()).await.map(drop)
            }
            Login::Scram { hash, user, password, is_token } => {
                let (client, first) =
                    scram::Client::start(*hash, user.expose(), *is_token, scram::nonce());
                let (challenge, password) = (self.step(first).await?, password.clone());
                let proved = self.pool.run(move || client.prove(&password, &challenge)).await;
                let (expected, last) = proved.map_err(|error| self.failed(error))?;
                expected.verify(&self.step(last).await?).map_err(|error| self.failed(error))
            }
            Login::Bearer(bearer) => {
                let bearer = Arc::clone(bearer);
                let message = self.pool.run(move || bearer.message()).await;
                let complaint = self.step(message.map_err(|error| self.failed(error))?).await?;
                // Any answer but an empty one is a refusal.
                match &*String::from_utf8_lossy(&complaint) {
                    "" => Ok(()),
                    reason => Err(self.refused(reason)),
                }
            }
            #[cfg(feature = "gssapi")]
            Login::Kerberos(kerberos) => {
                let host = self.connection.address.host.clone();
                Arc::clone(kerberos).log_in(self, host).await
            }
        }
    }

    async fn choose_mechanism(&mut self) -> Result<(), ClientError> {
        if self.connection.version::<SaslAuthenticateRequest>().is_err() {
            return Err(self.failed(
                "the server has no SASL, or is older than Kafka 1.0; check security.protocol",
            ));
        }
        let request = SaslHandshakeRequest::default().with_mechanism(string(self.mechanism.name()));
        let answer = self.connection.exchange(&request, 1).await?;
        match answer.error_code.err() {
            None => Ok(()),
            Some(ResponseError::UnsupportedSaslMechanism) => Err(self.failed(format!(
                "the listener does not offer it; set sasl.mechanism to one of {:?}",
                answer.mechanisms.iter().map(|name| name.as_str()).collect::<Vec<_>>()
            ))),
            Some(ResponseError::IllegalSaslState) => Err(self.failed(
                "the listener does not use SASL; set security.protocol to SSL or PLAINTEXT",
            )),
            Some(code) => Err(self.connection.error(Cause::Code(code))),
        }
    }

    /// Sends one message of the mechanism, and returns the answer.
    pub(super) async fn step(&mut self, message: Vec<u8>) -> Result<Bytes, ClientError> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let (version, sent_at) =
            (self.connection.version::<SaslAuthenticateRequest>()?, Instant::now());
        let answer = self.connection.exchange(&request, version).await?;
        if answer.error_code != 0 {
            return Err(self.refused(answer.error_message.as_deref().unwrap_or("no reason given")));
        }
        if let Ok(life_ms @ 1..) = u64::try_from(answer.session_lifetime_ms) {
            let due =
                sent_at + Duration::from_millis(life_ms).min(SESSION_LIFE_MAX).mul_f64(RENEW_AT);
            self.renew_at = Some(due.max(Instant::now() + RENEWAL_SPACING));
        }
        Ok(answer.auth_bytes)
    }

    pub(super) fn failed(&self, problem: impl ToString) -> ClientError {
        self.connection
            .error(Cause::Sasl { mechanism: self.mechanism.name(), problem: problem.to_string() })
    }

    fn refused(&self, reason: &str) -> ClientError {
        let suspect = match self.mechanism {
            Mechanism::Password(_) => "the user name and password in sasl.jaas.config",
            Mechanism::OAuthBearer => "the token's expiry, audience, issuer and scope",
            Mechanism::Gssapi => "the principal, and sasl.kerberos.service.name",
        };
        self.failed(format!("the server refuses the login ({reason:?}); check {suspect}"))
    }
}
