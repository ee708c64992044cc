//! Declaring tests and peers.

use super::env::RDMA_CORE_65;
use super::{Env, Link, Result};
use crate::capability::Capability;
use std::process::Command;

/// Declares a function as a test, with the capabilities that it needs or needs to be absent.
/// The function takes `&Env`, and returns nothing or a `Result`.
///
/// ```text
/// test!(a_send_arrives);
/// test!(an_atomic_is_refused, Rc, !Atomics);
/// test!(a_forgotten_buffer_stays_mapped, Rc; slow(), leaks());
/// ```
macro_rules! declare_test {
    ($name:ident $(, $need:expr)* $(; $($option:ident()),+)?) => {
        inventory::submit! {
            $crate::harness::Test::new(
                concat!(module_path!(), "::", stringify!($name)),
                |env| $crate::harness::Outcome::into_result($name(env)),
                || {
                    #[allow(unused_imports)]
                    use $crate::capability::Capability::*;
                    vec![$($crate::harness::Need::from($need)),*]
                },
            )$($(.$option())+)?
        }
    };
}

/// Declares a function for [`Env::peer`]. It takes `&Env` and `&mut Link`.
macro_rules! declare_peer {
    ($name:ident) => {
        inventory::submit! {
            $crate::harness::PeerEntry {
                name: || std::any::type_name_of_val(&$name),
                run: |env, link| $crate::harness::Outcome::into_result($name(env, link)),
            }
        }
    };
}

pub(crate) use {declare_peer, declare_test};

pub struct Test {
    path: &'static str,
    pub run: fn(&Env) -> Result,
    pub needs: fn() -> Vec<Need>,
    pub slow: bool,
    pub leaks: bool,
    pub alone: bool,
    /// Names what the test needs of the machine, if that is not there.
    pub missing_tool: fn() -> Option<&'static str>,
}

inventory::collect!(Test);

impl Test {
    pub const fn new(
        path: &'static str,
        run: fn(&Env) -> Result,
        needs: fn() -> Vec<Need>,
    ) -> Self {
        Self { path, run, needs, slow: false, leaks: false, alone: false, missing_tool: || None }
    }

    /// The test gets five times the time limit, and starts before the others.
    pub const fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// The test leaks on purpose, so memcheck looks only for its other errors.
    pub const fn leaks(self) -> Self {
        Self { leaks: true, ..self }
    }

    /// The test changes what other tests would see, so it runs after them, by itself.
    pub const fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// The test [counts instructions](super::count_instructions), so it is skipped without valgrind.
    pub const fn counts_instructions(self) -> Self {
        let missing_tool =
            || Command::new("valgrind").arg("--version").output().is_err().then_some("valgrind");
        Self { missing_tool, ..self }
    }

    /// The test has a [newest peer](Env::newest_peer), so it is skipped where xtask has not provided
    /// rdma-core 65.
    pub const fn has_newest_peer(self) -> Self {
        let missing_tool =
            || std::env::var_os(RDMA_CORE_65).is_none().then_some("a peer on rdma-core 65");
        Self { missing_tool, ..self }
    }

    /// The function's path, without the crate.
    pub fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    /// Every test, by name.
    pub fn all() -> Vec<&'static Self> {
        let mut tests: Vec<_> = inventory::iter::<Self>().collect();
        tests.sort_by_key(|test| test.name());
        tests
    }
}

pub struct PeerEntry {
    pub name: fn() -> &'static str,
    pub run: fn(&Env, &mut Link) -> Result,
}

inventory::collect!(PeerEntry);

/// A capability that must be present or, written with `!`, absent.
#[derive(Clone, Copy)]
pub struct Need {
    pub capability: Capability,
    pub present: bool,
}

impl From<Capability> for Need {
    fn from(capability: Capability) -> Self {
        Self { capability, present: true }
    }
}

impl std::ops::Not for Capability {
    type Output = Need;
    fn not(self) -> Need {
        Need { capability: self, present: false }
    }
}

/// What a test or a peer may return.
pub trait Outcome {
    fn into_result(self) -> Result;
}

impl Outcome for () {
    fn into_result(self) -> Result {
        Ok(())
    }
}

impl<E: Into<anyhow::Error>> Outcome for Result<(), E> {
    fn into_result(self) -> Result {
        self.map_err(Into::into)
    }
}
