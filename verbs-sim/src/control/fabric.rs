//! Choosing the network that a device joins.

use crate::Error;
use crate::sys::nonce;

/// A network. Devices of one user that join the same fabric reach each other, from any process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fabric(String);

impl Fabric {
    /// The environment variable that [`from_env`](Self::from_env) reads.
    pub const ENV: &str = "VERBS_SIM_FABRIC";

    /// A fabric that nobody has joined.
    pub fn private() -> Self {
        Self(format!("private-{:016x}", nonce()))
    }

    /// The fabric of this name, which has 1 to 64 bytes.
    ///
    /// # Errors
    /// [`Error::Options`] for a name of another length.
    pub fn named(name: &str) -> Result<Self, Error> {
        if !(1..=64).contains(&name.len()) {
            return Err(Error::Options(format!(
                "the fabric name `{name}` must have 1 to 64 bytes"
            )));
        }
        Ok(Self(name.into()))
    }

    /// The fabric that `VERBS_SIM_FABRIC` names, or else the one called `default`.
    ///
    /// # Errors
    /// Those of [`named`](Self::named).
    pub fn from_env() -> Result<Self, Error> {
        Self::named(&std::env::var_os(Self::ENV).unwrap_or("default".into()).to_string_lossy())
    }

    /// The name, to hand to another process.
    pub fn name(&self) -> &str {
        &self.0
    }
}
