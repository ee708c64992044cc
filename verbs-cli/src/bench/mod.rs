//! `verbs bench`: latency, bandwidth and message rate, through the safe `Worker`.
//!
//! The client drives. For each size both ends make new queues (`station.rs`) and connect them over
//! a control connection (`control.rs`), and the client measures latency and then bandwidth.

mod client;
mod control;
mod errors;
mod inbox;
mod report;
mod server;
mod shape;
mod site;
mod station;
mod untrusted;

use std::time::Duration;
use std::{fmt, panic, thread};

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use rdma_verbs::Mtu;
use serde::{Deserialize, Serialize};

use crate::nic::{Nic, Path};
use crate::wait::Waiter;
use crate::{flags, output, tcp};
use control::{Control, Hangup};
use report::Report;
use site::Site;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    operation: Operation,

    #[command(flatten)]
    peer: flags::Peer,

    #[command(flatten)]
    device: flags::Device,

    /// The slot of the local GID, in place of --gid
    #[arg(short = 'x', long, value_name = "INDEX", conflicts_with = "gid")]
    gid_index: Option<u8>,

    /// An MTU below the port's. The smaller of the two ends' counts
    #[arg(short, long, value_name = "BYTES", value_parser = flags::mtu)]
    mtu: Option<Mtu>,

    /// The service level [default: VERBS_SERVICE_LEVEL, or 0]
    #[arg(short = 'S', long, value_name = "LEVEL", value_parser = value_parser!(u8).range(..16))]
    sl: Option<u8>,

    /// On mlx5 and EFA, write the rings without the vendor's library. That has not yet run on a NIC
    #[arg(long)]
    direct: bool,

    /// As the server, refuse work that would take more memory than this
    #[arg(long, value_name = "MIB", default_value_t = 1024, conflicts_with_all = ["host", "loopback"])]
    max_memory: u32,

    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,

    /// Accepted, as perftest's users type it. No result depends on the CPU's frequency being fixed
    #[arg(short = 'F', long = "CPU-freq", hide = true)]
    _cpu_freq: bool,

    #[command(flatten)]
    work: Work,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The work (a server takes it from its client)")]
struct Work {
    /// The transport [default: SRD on EFA, otherwise RC]
    #[arg(short, long, value_name = "TRANSPORT", ignore_case = true)]
    connection: Option<Connection>,

    /// Bytes in a message, or a list [default: 8,64,512,4K,64K,1M, as far as the device goes]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = message_size)]
    size: Vec<u32>,

    /// Each power of two from 2 bytes to 8M, as far as the device goes
    #[arg(short, long, conflicts_with = "size")]
    all: bool,

    /// How long each measurement lasts
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "0.5")]
    #[arg(value_parser = flags::seconds)]
    duration: Duration,

    /// Messages in each measurement, on each queue pair, in place of a duration
    #[arg(short = 'n', long, value_name = "COUNT", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Queue pairs, for bandwidth
    #[arg(short, long, value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    qp: u16,

    /// Requests under way on each queue pair, for bandwidth
    #[arg(short, long, value_name = "COUNT", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    tx_depth: u16,

    /// Receives that the server keeps posted on each queue pair; fewer if they are large
    #[arg(short, long, value_name = "COUNT", default_value_t = 512)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    rx_depth: u16,

    /// Requests for each doorbell, for bandwidth
    #[arg(short = 'l', long = "post_list", alias = "post-list", value_name = "COUNT")]
    #[arg(default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    post_list: u16,

    /// Send and write messages up to this size inline [default: what costs the device nothing]
    #[arg(short = 'I', long = "inline_size", alias = "inline-size", value_name = "BYTES")]
    #[arg(value_parser = flags::size)]
    inline_size: Option<u32>,

    /// Write or read this many scattered pages of --size bytes with each request, for bandwidth
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["post_list", "inline_size"])]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pages: Option<u16>,

    /// Receive sends in a receive ring on each queue pair
    #[arg(long)]
    ring: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Send,
    Write,
    Read,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "UPPER")]
#[serde(rename_all = "UPPERCASE")]
enum Connection {
    Rc,
    Srd,
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

fn message_size(text: &str) -> Result<u32, String> {
    Some(flags::size(text)?).filter(|&size| size > 0).ok_or("a message has at least 1 byte".into())
}

pub fn run(args: &Args) -> Result<()> {
    let nic = Nic::open(&args.device)?;
    let path = Path { gid_index: args.gid_index, mtu: args.mtu, service_level: args.sl };
    let site =
        &Site { waiter: Waiter::new(&args.peer, &nic.context), nic, path, direct: args.direct };
    let timeout = args.peer.timeout;
    // Either end finds what is wrong with its own flags before it looks for the other.
    let report = if args.peer.loopback {
        let plan = client::Plan::new(site, args)?;
        let (near, far) = Control::pair(timeout)?;
        thread::scope(|scope| {
            let server =
                scope.spawn(|| far.talk(|far| server::run(site, args.operation, u32::MAX, far)));
            let measured = near.talk(|near| plan.run(near));
            let served = server.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            first_cause(measured, served)
        })?
    } else if args.peer.host.is_some() {
        client::Plan::new(site, args)?;
        let (site, control) = meet(site, &args.peer)?;
        control.talk(|control| client::Plan::new(&site, args)?.run(control))?
    } else {
        site.check()?;
        let (site, control) = meet(site, &args.peer)?;
        let serve =
            || control.talk(|control| server::run(&site, args.operation, args.max_memory, control));
        let report = errors::watch(&site.nic, serve)?;
        if !args.json {
            report.print_heading()?;
            report.results.iter().try_for_each(report::Row::print)?;
        }
        report
    };
    if args.json {
        return output::json(&report);
    }
    errors::describe(&report.error_counters).into_iter().try_for_each(output::line)
}

fn meet(site: &Site, peer: &flags::Peer) -> Result<(Site, Control)> {
    let stream = tcp::meet(peer)?;
    Ok((site.towards(&stream)?, Control::new(stream, peer.timeout)?))
}

/// The client's result, unless it only says that the server has failed.
fn first_cause(client: Result<Report>, server: Result<Report>) -> Result<Report> {
    match client {
        Err(error) if error.is::<Hangup>() => server.and(Err(error)),
        client => client,
    }
}
