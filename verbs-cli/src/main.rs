//! The `verbs` command. `docs/cli.md` is its manual.

#![forbid(unsafe_code)]

mod bench;
mod counters;
mod flags;
mod info;
mod nic;
mod output;
mod pattern;
mod pingpong;
mod run;
mod tcp;
mod wait;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

/// Inspect, test and benchmark RDMA devices
#[derive(Parser)]
#[command(name = "verbs", version)]
struct Cli {
    /// Use a simulated device in place of the real ones: mlx5, efa or hbl
    ///
    /// It takes options, as in mlx5:link=roce, and a list, as in mlx5,efa. One user's processes
    /// reach each other, unless VERBS_SIM_FABRIC gives them different fabrics.
    #[arg(long, global = true, value_name = "DEVICE", display_order = 900)]
    sim: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the devices with their ports, GIDs and capabilities, or why there are none
    Info(info::Args),
    /// Show the ports' counters of traffic and errors
    Counters(counters::Args),
    /// Send messages back and forth with `verbs pingpong` or with ibv_rc_pingpong
    Pingpong(pingpong::Args),
    /// Measure latency percentiles, bandwidth and message rate over a sweep of sizes
    Bench(bench::Args),
    /// Run any program on the devices of --sim
    Run(run::Args),
}

fn run(cli: &Cli) -> Result<ExitCode> {
    let on_the_devices = |command: &dyn Fn() -> Result<()>| {
        let _devices = cli.sim.as_deref().map(verbs_sim::start).transpose().context("--sim")?;
        command().map(|()| ExitCode::SUCCESS)
    };
    match (&cli.command, &cli.sim) {
        (Command::Info(args), _) => on_the_devices(&|| info::run(args)),
        (Command::Counters(args), _) => on_the_devices(&|| counters::run(args)),
        (Command::Pingpong(args), _) => on_the_devices(&|| pingpong::run(args)),
        (Command::Bench(args), _) => on_the_devices(&|| bench::run(args)),
        (Command::Run(args), Some(devices)) => run::run(args, devices),
        (Command::Run(_), None) => {
            let missing = clap::error::ErrorKind::MissingRequiredArgument;
            Cli::command().error(missing, "`run` needs --sim, as in --sim mlx5").exit()
        }
    }
}

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(status) => status,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}
