//! The suite that every row of the matrix runs, one module a topic. See `docs/testing.md`.

#![allow(unexpected_cfgs, reason = "inventory's macros name systems that older compilers lack")]

mod capability;
#[allow(dead_code, reason = "which helpers are in use depends on the features")]
mod fixture;
#[allow(dead_code, unused_imports, reason = "which helpers are in use depends on the features")]
mod harness;
mod probe;

mod aarch64;
#[cfg(all(feature = "alloc", feature = "mlx5"))]
mod alloc;
mod cli;
#[cfg(feature = "cm")]
mod cm;
mod counters;
mod cq;
mod device;
#[cfg(all(feature = "mlx5", target_arch = "x86_64"))]
mod direct;
mod domain;
#[cfg(feature = "efa")]
mod efa;
mod errors;
#[cfg(feature = "efa")]
mod examples;
mod faults;
mod fork;
#[cfg(feature = "hbl")]
mod hbl;
mod memory;
#[cfg(feature = "mlx5")]
mod mlx5;
#[allow(dead_code, reason = "which helpers are in use depends on the features")]
mod network;
mod qp;
mod raw;
mod resize;
mod simulator;
mod stock;
mod symbols;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(target_arch = "x86_64")]
mod vendors;
mod worker;

fn main() -> std::process::ExitCode {
    harness::main()
}
