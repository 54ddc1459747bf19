//! What a client shows to its peers. It is read on the pool, and read again when its files change.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use kmirror_io::Pool;
use rustls::ClientConfig;

use super::oauth::Bearer;
use crate::config::sasl_keys::JAAS;
use crate::config::{Address, ClientSecurity, LoginMechanism, Mechanism};
use crate::security::scram::Hash;
use crate::security::{Entries, Inputs, Reloading, Secret, SettingError, jaas};

/// A handle that the connections of one client share.
#[derive(Clone)]
pub struct Credentials {
    security: Arc<ClientSecurity>,
    stored: Option<PathBuf>,
    loaded: Arc<OnceLock<Reloading<Loaded>>>,
    peer_expiries: Arc<Mutex<HashMap<Address, i64>>>,
    pub(super) pool: Pool,
}

#[derive(Default)]
pub(super) struct Loaded {
    pub(super) tls: Option<Arc<ClientConfig>>,
    pub(super) login: Option<(Mechanism, Login)>,
}

pub(super) enum Login {
    Plain {
        user: Secret,
        password: Secret,
    },
    Scram {
        hash: Hash,
        user: Secret,
        password: Secret,
        is_token: bool,
    },
    Bearer(Arc<Bearer>),
    #[cfg(feature = "gssapi")]
    Kerberos(Arc<super::kerberos::Kerberos>),
}

/// The options of the JAAS login module.
pub(super) type Options = HashMap<String, Secret>;

impl Credentials {
    /// `stored` is the node's own directory of secrets.
    pub fn new(security: &ClientSecurity, stored: Option<PathBuf>, pool: Pool) -> Self {
        let (loaded, peer_expiries) = Default::default();
        Self { security: Arc::new(security.clone()), stored, loaded, peer_expiries, pool }
    }

    /// When the certificate expires that each peer showed last, in seconds since 1970.
    pub fn peer_expiries(&self) -> MutexGuard<'_, HashMap<Address, i64>> {
        self.peer_expiries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that every store and reference can be read. It asks no server.
    pub async fn validate(&self) -> Result<(), SettingError> {
        self.load().await.map(drop)
    }

    pub(super) async fn load(&self) -> Result<Arc<Loaded>, SettingError> {
        if *self.security == ClientSecurity::default() {
            return Ok(Arc::default());
        }
        let Self { security, stored, loaded, .. } = self.clone();
        let load = move || match loaded.get() {
            Some(known) => Ok(known.refresh()),
            None => {
                let first =
                    Reloading::new(Inputs::new(stored), move |inputs| read(&security, inputs))?;
                Ok(loaded.get_or_init(|| first).current())
            }
        };
        self.pool.run(load).await
    }
}

fn read(security: &ClientSecurity, inputs: &mut Inputs) -> Result<Loaded, SettingError> {
    let tls = security.tls.as_ref().map(|tls| tls.client(inputs)).transpose()?;
    let login = security.sasl.as_ref().map(|(mechanism, entries)| {
        read_login(*mechanism, entries, inputs).map(|login| (*mechanism, login))
    });
    Ok(Loaded { tls: tls.map(Arc::new), login: login.transpose()? })
}

fn read_login(
    mechanism: Mechanism,
    entries: &Entries,
    inputs: &mut Inputs,
) -> Result<Login, SettingError> {
    let options = entries.get(inputs, JAAS)?.as_ref().map(jaas::options).transpose();
    let options = options.map_err(|problem| SettingError::new(JAAS, problem))?.unwrap_or_default();
    let required = |name: &str| {
        let missing = || format!("{} needs the option {name}=\"...\" in it", mechanism.name());
        options.get(name).cloned().ok_or_else(|| SettingError::new(JAAS, missing()))
    };
    Ok(match mechanism {
        Mechanism::Password(LoginMechanism::Plain) => {
            Login::Plain { user: required("username")?, password: required("password")? }
        }
        Mechanism::Password(LoginMechanism::Scram(hash)) => Login::Scram {
            hash,
            user: required("username")?,
            password: required("password")?,
            is_token: is_true(options.get("tokenauth")),
        },
        Mechanism::OAuthBearer => Login::Bearer(Bearer::new(entries, &options, inputs)?.into()),
        #[cfg(feature = "gssapi")]
        Mechanism::Gssapi => {
            Login::Kerberos(super::kerberos::Kerberos::new(entries, &options, inputs)?.into())
        }
        #[cfg(not(feature = "gssapi"))]
        Mechanism::Gssapi => {
            let problem = "this build lacks GSSAPI, which is the default; name another mechanism, or build with `--features gssapi`";
            return Err(SettingError::new("sasl.mechanism", problem));
        }
    })
}

pub(super) fn is_true(value: Option<&Secret>) -> bool {
    value.is_some_and(|value| value.expose().eq_ignore_ascii_case("true"))
}
