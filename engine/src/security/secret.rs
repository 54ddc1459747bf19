//! Text that must not be shown.

use std::fmt;

use subtle::ConstantTimeEq;

/// A password, key or token. It has no `Display` and no `Serialize`, and its `Debug` hides it.
#[derive(Clone, Default, Eq)]
pub struct Secret(String);

impl Secret {
    /// The text, for the one place that needs it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

/// The time taken does not tell where two secrets differ.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

/// Whether `value` is a secret. The key can have a listener's prefix.
pub fn is_secret(key: &str, value: &str) -> bool {
    ["password", "secret", "jaas.config", "keystore.key"].iter().any(|end| key.ends_with(end))
        || (key.ends_with(".url") && value.contains('@'))
}
