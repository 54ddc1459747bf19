//! Tokens for OAUTHBEARER (RFC 7628): from a file, or for client credentials (RFC 6749, 4.4).

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::credentials::{Options, is_true};
use crate::clock;
use crate::config::sasl_keys::{CLIENT_ID, CLIENT_SECRET, JAAS, SCOPE, TOKEN_URL, URL_ENCODE};
use crate::config::token_file;
use crate::security::{
    Entries, Inputs, Reference, Secret, SettingError, TlsSettings, crypto_provider,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_SIZE_MAX: u64 = 1 << 20;
/// The share of a token's life after which a new one is asked for, as in Java.
const REFRESH_AT: f64 = 0.8;
/// After a failure the endpoint is left alone for this long, however many connections want a token.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LIFE_MAX: Duration = Duration::from_secs(24 * 3600);
const FORM: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'*');

pub(super) struct Bearer {
    source: Source,
    /// The JAAS options `extension_*`, in the form of the message.
    extensions: Secret,
}

enum Source {
    File(Secret),
    Endpoint(Endpoint, Mutex<Option<Cached>>),
}

struct Endpoint {
    agent: ureq::Agent,
    url: Secret,
    authorization: Secret,
    scope: Option<Secret>,
}

struct Cached {
    token: Result<Secret, String>,
    refresh_at: Instant,
    expires_at: Instant,
}

impl Bearer {
    pub(super) fn new(
        entries: &Entries,
        options: &Options,
        inputs: &mut Inputs,
    ) -> Result<Self, SettingError> {
        let missing =
            || SettingError::new(TOKEN_URL, "OAUTHBEARER needs an https: or file: URL here");
        let url = entries.get(inputs, TOKEN_URL)?.ok_or_else(missing)?;
        let source = match token_file(url.expose()) {
            Some(path) => match String::from_utf8_lossy(&inputs.read(TOKEN_URL, &path)?).trim() {
                "" => return Err(SettingError::new(TOKEN_URL, "the token file is empty")),
                token => Source::File(token.into()),
            },
            None if url.expose().starts_with("http") => {
                Source::Endpoint(Endpoint::new(url, entries, options, inputs)?, Mutex::default())
            }
            None => return Err(missing()),
        };
        let extensions = options.iter().filter_map(|(key, value)| {
            Some(format!("{}={}\x01", key.strip_prefix("extension_")?, value.expose()))
        });
        Ok(Self { source, extensions: extensions.collect::<String>().into() })
    }

    /// The client's one message. It may wait for the endpoint.
    pub(super) fn message(&self) -> Result<Vec<u8>, String> {
        let token = match &self.source {
            Source::File(token) => token.clone(),
            Source::Endpoint(endpoint, cached) => {
                let mut cached = cached.lock().unwrap_or_else(PoisonError::into_inner);
                let renewed = endpoint.renew(cached.take());
                cached.insert(renewed).token.clone()?
            }
        };
        Ok(format!("n,,\x01auth=Bearer {}\x01{}\x01", token.expose(), self.extensions.expose())
            .into())
    }
}

impl Endpoint {
    fn new(
        url: Secret,
        entries: &Entries,
        options: &Options,
        inputs: &mut Inputs,
    ) -> Result<Self, SettingError> {
        let encodes = is_true(entries.get(inputs, URL_ENCODE)?.as_ref());
        // Kafka 4.1 moved these from the JAAS options to keys of their own.
        let mut either = |key, option: &str| {
            entries.get(inputs, key).map(|value| value.or_else(|| options.get(option).cloned()))
        };
        let scope = either(SCOPE, "scope")?;
        let mut required = |key, option| {
            let missing = format!("set it, or the option {option} of sasl.jaas.config");
            let value = either(key, option)?.ok_or(SettingError::new(key, missing))?;
            let text = value.expose();
            Ok(if encodes { utf8_percent_encode(text, FORM).to_string() } else { text.into() })
        };
        let pair = [required(CLIENT_ID, "clientId")?, required(CLIENT_SECRET, "clientSecret")?];
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(pair.join(":"))).into();

        // As in Java, the endpoint's trust store is among the JAAS options.
        let mut tls =
            TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(crypto_provider()));
        if url.expose().starts_with("https") {
            let option = |key| options.get(key).map(Secret::expose);
            // The options are resolved already. A reference that shows only now was spelled with
            // escapes, and so was not seen when the settings were admitted.
            if TlsSettings::KEYS
                .into_iter()
                .filter_map(option)
                .flat_map(Reference::all)
                .next()
                .is_some()
            {
                return Err(SettingError::new(JAAS, "a reference in it cannot have escapes"));
            }
            let trusted = TlsSettings::new(option).trusted(inputs)?;
            let roots = trusted.iter().map(|der| Certificate::from_der(der).to_owned());
            tls = tls.root_certs(RootCerts::Specific(Arc::new(roots.collect())));
        }
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(REQUEST_TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None);
        Ok(Self { agent: config.build().into(), url, authorization, scope })
    }

    /// While the endpoint is down, a token is used for as long as it lasts.
    fn renew(&self, cached: Option<Cached>) -> Cached {
        let asked_at = Instant::now();
        let old = match cached {
            Some(fresh) if asked_at < fresh.refresh_at => return fresh,
            old => old,
        };
        let (answer, now) = (self.request(), Instant::now());
        let refresh_at = now + RETRY_AFTER;
        match (answer, old) {
            (Ok((token, life)), _) => Cached {
                token: Ok(token),
                refresh_at: asked_at + life.mul_f64(REFRESH_AT),
                expires_at: asked_at + life,
            },
            (Err(_), Some(old)) if now < old.expires_at => Cached { refresh_at, ..old },
            (Err(error), _) => Cached { token: Err(error), refresh_at, expires_at: now },
        }
    }

    fn request(&self) -> Result<(Secret, Duration), String> {
        let failed = |error| match error {
            // The text of this one has the URL, which may have a password.
            ureq::Error::BadUri(_) => format!("{TOKEN_URL} is not a valid URL"),
            error => format!("cannot get a token ({error}); check {TOKEN_URL}"),
        };
        let scope = self.scope.iter().map(|scope| ("scope", scope.expose()));
        let request = self.agent.post(self.url.expose()).header("Accept", "application/json");
        let mut response = request
            .header("Authorization", self.authorization.expose())
            .send_form([("grant_type", "client_credentials")].into_iter().chain(scope))
            .map_err(failed)?;
        let body = response.body_mut().with_config().limit(RESPONSE_SIZE_MAX).read_to_vec();
        let body: Value = serde_json::from_slice(&body.map_err(failed)?).unwrap_or_default();
        let token = body["access_token"].as_str().filter(|_| response.status().is_success());
        let token = token.ok_or_else(|| {
            format!("the token endpoint answers {} and gives no token; check the client's ID, secret and scope", response.status())
        })?;
        let life = seconds_left(token).or(body["expires_in"].as_u64()).unwrap_or(0);
        Ok((token.into(), Duration::from_secs(life).min(LIFE_MAX)))
    }
}

/// What a JWT says of its own life. The broker goes by that.
fn seconds_left(token: &str) -> Option<u64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let expiry = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()?;
    Some(expiry.saturating_sub(clock::now_ms() as u64 / 1000 + 1))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn while_the_endpoint_is_down_a_token_is_used_until_it_expires() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/token", listener.local_addr().unwrap());
        let hanging_up = std::thread::spawn(move || listener.incoming().take(2).for_each(drop));
        let options = ["clientId", "clientSecret"].map(|key| (key.into(), "x".into())).into();
        let entries = Entries::new(&[], |_| None);
        let endpoint =
            Endpoint::new(url.into(), &entries, &options, &mut Inputs::default()).unwrap();
        let now = Instant::now();
        let due =
            |life| Cached { token: Ok("old".into()), refresh_at: now, expires_at: now + life };

        let kept = endpoint.renew(Some(due(LIFE_MAX)));
        assert_eq!(kept.token.unwrap().expose(), "old");
        assert!(kept.refresh_at >= now + RETRY_AFTER);
        let error = endpoint.renew(Some(due(Duration::ZERO))).token.unwrap_err();
        assert!(error.contains("cannot get a token"), "{error}");
        hanging_up.join().unwrap();
    }
}
