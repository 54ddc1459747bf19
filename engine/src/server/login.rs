//! Finds out who a client is: the TLS handshake, then SASL. Nothing else is answered until then.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use kmirror_io::Stream;

use super::Service;
use super::limits::{FAILED_LOGIN_DELAY, HANDSHAKE};
use super::listener::Listener;
use super::request::{End, Raw, announced_size};
use super::users::{ANONYMOUS, Users};
use crate::config::LoginMechanism;
use crate::protocol::frame::{self, SIZE_LEN};
use crate::security::scram::{self, Greeting, Hash};

/// It does not tell whether the user exists.
const REJECTION: &str = "Authentication failed: the user name or the password is wrong";

/// The client's principal.
pub(super) async fn identify(
    service: &Service,
    listener: &Listener,
    stream: &mut Stream,
) -> Result<String, End> {
    let (closer, time_max) = (stream.closer(), service.budget.limits.login_time_max);
    let name = tokio::time::timeout(time_max, user_name(service, listener, stream)).await;
    // A receive that is dropped on a ring would keep the socket open.
    let name = name.inspect_err(|_| closer.close()).or(Err(End::Gone))??;
    Ok(format!("User:{name}"))
}

/// Makes the handshake, if the listener has TLS.
pub(super) async fn start_tls(listener: &Listener, stream: &mut Stream) -> Result<(), End> {
    if let Some(tls) = &listener.tls {
        // A silent connection costs no TLS state.
        stream.fill(1).await?;
        let failed = |cause: &dyn std::fmt::Display| {
            End::Refused(format!("its TLS handshake has failed: {cause}"))
        };
        let connection =
            rustls::ServerConnection::new(tls.current()).map_err(|cause| failed(&cause))?;
        let started = stream.start_tls(connection).await;
        started.map_err(|error| error.get_ref().map_or(End::Gone, |cause| failed(cause)))?;
    }
    Ok(())
}

async fn user_name(
    service: &Service,
    listener: &Listener,
    stream: &mut Stream,
) -> Result<String, End> {
    start_tls(listener, stream).await?;
    if !listener.config.mechanisms.is_empty() {
        let (mechanism, framed) = agree(stream, service, &listener.config.mechanisms).await?;
        return Exchange { service, stream, framed, request: None }.run(mechanism).await;
    }
    certified_user(listener, stream)
}

/// The user that the peer's certificate stands for.
pub(super) fn certified_user(listener: &Listener, stream: &Stream) -> Result<String, End> {
    stream.peer_certificate().map_or(Ok(ANONYMOUS.into()), |certificate| {
        listener.config.mapping_rules.user_of(certificate).map_err(End::Refused)
    })
}

fn too_early(raw: &Raw) -> End {
    End::Refused(format!(
        "it has sent API {} without logging in; this listener needs SASL",
        raw.key
    ))
}

/// The mechanism that the client chooses, and whether its tokens will come in SaslAuthenticate.
async fn agree(
    stream: &mut Stream,
    service: &Service,
    offered: &[LoginMechanism],
) -> Result<(LoginMechanism, bool), End> {
    loop {
        let raw = Raw::read_handshake(stream, service.budget.limits).await?;
        if raw.key == ApiVersionsRequest::KEY {
            stream.send(raw.answer_versions()?).await?;
            continue;
        } else if raw.key != SaslHandshakeRequest::KEY {
            return Err(too_early(&raw));
        }
        let wanted = raw.parse::<SaslHandshakeRequest>()?.0.mechanism;
        let chosen = offered.iter().find(|mechanism| mechanism.name() == wanted.as_str());
        let response = SaslHandshakeResponse::default()
            .with_error_code(chosen.map_or(ResponseError::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(offered.iter().map(|mechanism| mechanism.name().into()).collect());
        stream.send(raw.reply(&response)?).await?;
        let unknown =
            || End::Refused("its SASL mechanism is not in sasl.enabled.mechanisms".into());
        return Ok((*chosen.ok_or_else(unknown)?, raw.version > 0));
    }
}

/// Answers SASL on a listener that has none, or from a client that has logged in.
pub(super) fn out_of_turn(raw: &Raw) -> Result<Vec<Bytes>, End> {
    let code = ResponseError::IllegalSaslState.code();
    match raw.key {
        SaslHandshakeRequest::KEY => {
            raw.reply(&SaslHandshakeResponse::default().with_error_code(code))
        }
        _ => raw.reply(&SaslAuthenticateResponse::default().with_error_code(code)),
    }
}

/// The tokens of one login.
struct Exchange<'a> {
    service: &'a Service,
    stream: &'a mut Stream,
    /// After version 0 of the handshake, a token has only its size around it.
    framed: bool,
    /// The SaslAuthenticate that waits for its answer.
    request: Option<Raw>,
}

impl Exchange<'_> {
    async fn run(mut self, mechanism: LoginMechanism) -> Result<String, End> {
        let first = self.receive().await?;
        let proven = match mechanism {
            LoginMechanism::Plain => self.plain(first).await.map(|user| (user, Vec::new())),
            LoginMechanism::Scram(hash) => self.scram(hash, &first).await?,
        };
        if let Some((user, last)) = proven {
            return self.send(last).await.map(|()| user);
        }
        tokio::time::sleep(FAILED_LOGIN_DELAY).await;
        if let Some(raw) = &self.request {
            let response = SaslAuthenticateResponse::default()
                .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                .with_error_message(Some(REJECTION.into()));
            self.stream.send(raw.reply(&response)?).await?;
        }
        // The name is left out, since people type their password there.
        Err(End::Refused(format!("its login with {} has failed", mechanism.name())))
    }

    async fn receive(&mut self) -> Result<Bytes, End> {
        if !self.framed {
            self.stream.fill(SIZE_LEN).await?;
            let size = announced_size(self.stream, HANDSHAKE.size_max)?;
            self.stream.consume(SIZE_LEN);
            return Ok(self.stream.read_bytes(size).await?);
        }
        let raw = Raw::read_handshake(self.stream, self.service.budget.limits).await?;
        if raw.key != SaslAuthenticateRequest::KEY {
            return Err(too_early(&raw));
        }
        Ok(self.request.insert(raw).parse::<SaslAuthenticateRequest>()?.0.auth_bytes)
    }

    async fn send(&mut self, token: Vec<u8>) -> Result<(), End> {
        let frames = match &self.request {
            Some(raw) => {
                let response = SaslAuthenticateResponse::default().with_error_message(None);
                raw.reply(&response.with_auth_bytes(token.into()))?
            }
            None => frame::sized(token.into()),
        };
        Ok(self.stream.send(frames).await?)
    }

    /// Reading a credential waits for the disk, and hashing a password takes milliseconds.
    async fn off_shard<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Users) -> T + Send + 'static,
    ) -> T {
        let (_turn, users) =
            (self.service.budget.hashings.acquire().await, self.service.users.clone());
        self.service.pool.run(move || work(&users)).await
    }

    /// RFC 4616. As in Kafka, a client cannot ask to act as someone else.
    async fn plain(&self, token: Bytes) -> Option<String> {
        let parts: Vec<_> = std::str::from_utf8(&token).ok()?.split('\0').collect();
        let [acting_as, user, password] = parts[..] else { return None };
        let user = (acting_as.is_empty() || acting_as == user).then(|| user.to_owned())?;
        let password = password.into();
        self.off_shard(move |users| users.has_password(&user, &password).then_some(user)).await
    }

    /// The user and the last token, if the client proves itself.
    async fn scram(&mut self, hash: Hash, first: &[u8]) -> Result<Option<(String, Vec<u8>)>, End> {
        let Ok(greeting) = Greeting::parse(first) else { return Ok(None) };
        let user = greeting.user.clone();
        let (credential, user) =
            self.off_shard(move |users| (users.credential(&user, hash), user)).await;
        let (server, challenge) = greeting.challenge(hash, credential, &scram::nonce());
        self.send(challenge).await?;
        Ok(server.finish(&self.receive().await?).ok().map(|last| (user, last)))
    }
}
