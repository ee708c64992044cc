//! What a program gets here when it chooses nothing, and why.

use rdma_verbs::defaults::{self, Chosen, Variable};
use rdma_verbs::{Context, Result};

use super::section::{Section, Value};
use super::warnings::Warnings;

/// The operator's variables that are set.
pub fn environment(warnings: &mut Warnings) -> Value {
    let row = |Variable { name, value, .. }| {
        let error = value.as_ref().err().map(ToString::to_string);
        error.iter().for_each(|error| warnings.add(error));
        Section::new().with("name", name).with("value", value.ok()).with("error", error)
    };
    Value::Table(defaults::variables().into_iter().map(row).collect())
}

pub fn device(warnings: &mut Warnings) -> Section {
    describe("name", defaults::device(), |context| context.name().into(), warnings)
}

pub fn port(context: &Context) -> Section {
    // The ports' own warnings say what is wrong with them.
    describe("port", defaults::port(context), |port| port.port.into(), &mut Warnings::default())
}

/// The choice under `key` with its reason, or else the error, which is a warning too.
pub fn describe<T>(
    key: &'static str,
    chosen: Result<Chosen<T>>,
    show: impl FnOnce(&T) -> Value,
    warnings: &mut Warnings,
) -> Section {
    let error = chosen.as_ref().err().map(ToString::to_string);
    error.iter().for_each(|error| warnings.add(error));
    let (value, reason) = chosen.ok().map(|chosen| (show(&chosen.value), chosen.reason)).unzip();
    Section::new().with(key, value).with("reason", reason).with("error", error)
}
