//! SASL's GSSAPI mechanism (RFC 4752). Every call that may wait for the KDC runs on the pool.

use std::ffi::CString;
use std::sync::Arc;

use libgssapi::context::{ClientCtx, CtxFlags, SecurityContext};
use libgssapi::error::Error;
use libgssapi::name::Name;
use libgssapi::oid::{GSS_MECH_KRB5, GSS_NT_HOSTBASED_SERVICE};

use super::ClientError;
use super::credentials::{Options, is_true};
use super::sasl::Exchange;
use crate::config::sasl_keys::{JAAS, KERBEROS_SERVICE};
use crate::security::{Entries, Inputs, Secret, SettingError};

/// Chooses no security layer, and so no size for one. Kafka leaves that to TLS.
const NO_LAYER: [u8; 4] = [1, 0, 0, 0];
/// Kerberos needs two.
const ROUNDS_MAX: usize = 4;

pub(super) struct Kerberos {
    service: Secret,
    principal: Option<CString>,
    store: Vec<(CString, CString)>,
}

impl Kerberos {
    /// Takes the options of Java's `Krb5LoginModule`.
    pub(super) fn new(
        entries: &Entries,
        options: &Options,
        inputs: &mut Inputs,
    ) -> Result<Self, SettingError> {
        let service =
            entries.get(inputs, KERBEROS_SERVICE)?.or_else(|| options.get("serviceName").cloned());
        let missing =
            || SettingError::new(KERBEROS_SERVICE, "GSSAPI needs it; it is usually kafka");
        let text = |text: &str| {
            CString::new(text).map_err(|_| SettingError::new(JAAS, "an option has a NUL"))
        };
        let option = |name| options.get(name).map(Secret::expose);
        let mut store = Vec::new();
        if let Some(keytab) = option("keyTab").filter(|_| is_true(options.get("useKeyTab"))) {
            inputs.read(JAAS, keytab.as_ref())?;
            // With a cache of its own, the library renews the ticket and disturbs no other program.
            let cache =
                format!("MEMORY:kmirror:{keytab}:{}", option("principal").unwrap_or_default());
            store.push((c"client_keytab".into(), text(keytab)?));
            store.push((c"ccache".into(), text(&cache)?));
        } else if let Some(cache) = option("ticketCache") {
            store.push((c"ccache".into(), text(cache)?));
        }
        let principal = option("principal").map(text).transpose()?;
        Ok(Self { service: service.ok_or_else(missing)?, principal, store })
    }

    fn context(&self, host: &str) -> Result<ClientCtx, Error> {
        let credentials = kmirror_io::kerberos::acquire(self.principal.as_ref(), &self.store)?;
        let target = format!("{}@{host}", self.service.expose());
        let target = Name::new(target.as_bytes(), Some(GSS_NT_HOSTBASED_SERVICE))?;
        let flags = CtxFlags::GSS_C_MUTUAL_FLAG
            | CtxFlags::GSS_C_SEQUENCE_FLAG
            | CtxFlags::GSS_C_INTEG_FLAG;
        Ok(ClientCtx::new(Some(credentials), target, flags, Some(GSS_MECH_KRB5)))
    }

    pub(super) async fn log_in(
        self: Arc<Self>,
        exchange: &mut Exchange<'_>,
        host: String,
    ) -> Result<(), ClientError> {
        let explain = |error: Error| {
            let error = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            format!(
                "{error}; check the keytab or ticket, the principal, {KERBEROS_SERVICE} and krb5.conf"
            )
        };
        let context = exchange.pool.run(move || self.context(&host).map_err(explain)).await;
        let (mut context, mut answer) =
            (context.map_err(|error| exchange.failed(error))?, None::<bytes::Bytes>);
        for _ in 0..ROUNDS_MAX {
            let step = move || {
                let token = context.step(answer.as_deref(), None).map_err(explain);
                token.map(|token| (token.map_or_else(Vec::new, |token| token.to_vec()), context))
            };
            let token;
            (token, context) =
                exchange.pool.run(step).await.map_err(|error| exchange.failed(error))?;
            let received = exchange.step(token).await?;
            if context.is_complete() {
                let choice = context.unwrap(&received).and_then(|_| context.wrap(false, &NO_LAYER));
                let choice = choice.map_err(|error| exchange.failed(explain(error)))?.to_vec();
                return exchange.step(choice).await.map(drop);
            }
            answer = Some(received);
        }
        Err(exchange.failed("the server does not bring the exchange to an end"))
    }
}
