//! Which rdma-core a program runs on.

use crate::setup::{conda, packages};
use anyhow::Result;
use std::collections::BTreeMap;
use std::env;
use std::path::Path;

/// Environment variables.
pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
pub enum Release {
    /// The one that this system has installed
    #[default]
    #[serde(rename = "system")]
    System,
    /// Release 65, from conda-forge
    #[value(name = "65")]
    #[serde(rename = "65")]
    V65,
}

#[derive(clap::Args)]
pub struct Choice {
    /// The libraries and the stock programs to use
    #[arg(long, value_name = "RELEASE", default_value = "system")]
    rdma_core: Release,
}

impl Choice {
    pub fn variables(&self) -> Result<Variables> {
        self.rdma_core.variables()
    }
}

impl Release {
    /// Installs the release, and returns the variables that make programs use it.
    pub fn variables(self) -> Result<Variables> {
        match self {
            Self::System => packages::ensure(packages::RDMA).map(|()| Variables::new()),
            Self::V65 => Ok(variables_for(&conda::rdma_core_65()?)),
        }
    }
}

/// The variables that put the rdma-core below `prefix` before any other.
pub fn variables_for(prefix: &Path) -> Variables {
    let first = |name: &str, directory| prepend(name, &prefix.join(directory));
    [first("LD_LIBRARY_PATH", "lib"), first("PATH", "bin")].into()
}

/// The search path `name` with `entry` in front.
pub fn prepend(name: &str, entry: &Path) -> (String, String) {
    let value = match env::var(name) {
        Ok(rest) if !rest.is_empty() => format!("{}:{rest}", entry.display()),
        _ => entry.display().to_string(),
    };
    (name.to_owned(), value)
}
