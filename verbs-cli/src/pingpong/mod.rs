//! `verbs pingpong`: the other end of rdma-core's `ibv_rc_pingpong`, or of itself.

mod player;
mod wire;

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::value_parser;
use rdma_verbs::prelude::*;
use rdma_verbs::{Mtu, Transport};

use crate::nic::{Nic, Path, affordable_receives};
use crate::wait::Waiter;
use crate::{flags, output, tcp};
use player::{Player, Role, Rules};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    peer: flags::Peer,

    #[command(flatten)]
    device: flags::Device,

    /// Bytes in a message, the same at both ends
    #[arg(short, long, value_name = "BYTES", default_value = "4096", value_parser = flags::size)]
    size: u32,

    /// Exchanges, the same at both ends
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    iters: u64,

    /// The path's MTU, the same at both ends [default: 1024]
    #[arg(short, long, value_name = "BYTES", value_parser = flags::mtu)]
    mtu: Option<Mtu>,

    /// Receives to keep posted; fewer if they are large
    #[arg(short, long, value_name = "COUNT", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    rx_depth: u32,

    /// The slot of the local GID [default: the one that `verbs info` marks]
    #[arg(short, long, value_name = "INDEX")]
    gid_idx: Option<u8>,

    /// The service level
    #[arg(short = 'l', long, value_name = "LEVEL", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u8).range(..16))]
    sl: u8,

    /// Check every byte that arrives; give it to the client too. --loopback always checks
    #[arg(short, long)]
    chk: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let nic = Nic::open(&args.device)?;
    // The C program's messages carry no MTU, so its default must be ours.
    let mtu = args.mtu.or(Some(Mtu::B1024.min(nic.port.active_mtu)));
    let path = Path { gid_index: args.gid_idx, mtu, service_level: args.sl, traffic_class: 0 };
    let spec = nic.on_path(nic.reliable(), &path)?;
    let rules = Rules {
        size: args.size as usize,
        exchanges: args.iters,
        receives: affordable_receives(args.rx_depth, args.size.into()),
        check: args.chk || args.peer.loopback,
    };
    let roles: &[Role] = match (args.peer.loopback, &args.peer.host) {
        (true, _) => &[Role::Client, Role::Server],
        (false, Some(_)) => &[Role::Client],
        (false, None) => &[Role::Server],
    };

    let waiter = Waiter::new(&args.peer, &nic.context);
    let cq = nic.context.create_cq(waiter.cq((rules.receives + 1) * roles.len() as u32))?;
    let mut worker = Worker::new(&nic.context.alloc_pd()?, cq)?;
    let players = roles.iter().map(|&role| Player::new(&mut worker, spec.clone(), role, rules));
    let mut players = players.collect::<Result<Vec<_>>>()?;

    let local = worker.endpoint(players[0].qp)?;
    output::line(format_args!("  device:         {}, {}", nic, local.transport()))?;
    show("local address: ", &local)?;
    let remote = match &players[..] {
        [client, server] => {
            let remote = worker.endpoint(server.qp)?;
            worker.connect(client.qp, &remote)?;
            worker.connect(server.qp, &local)?;
            remote
        }
        _ => meet(&args.peer, &mut worker, players[0].qp, &local)?,
    };
    show("remote address:", &remote)?;

    let elapsed = play(&mut worker, &mut players, waiter, args.iters).with_context(|| {
        let over = players.iter().map(Player::exchanges).min().unwrap_or(0);
        format!("after {over} of {} exchanges", args.iters)
    })?;
    worker.close()?;
    summarize(rules, elapsed)
}

/// Connects `qp` to the other process, and returns that one's endpoint.
fn meet(peer: &flags::Peer, worker: &mut Worker, qp: QpId, local: &Endpoint) -> Result<Endpoint> {
    let (stream, is_client) = (&tcp::meet(peer)?, peer.host.is_some());
    if is_client {
        wire::send(stream, local, local.needs_gid())?;
    }
    let remote = wire::receive(stream, local.transport()).context("no address came")?;
    ensure!(
        remote.needs_gid() || !local.needs_gid() || local.transport() != Transport::Rc,
        "the peer gave no GID, and this end needs one: run the peer with -g"
    );
    worker.connect(qp, &remote)?;
    if is_client {
        wire::send_done(stream)?;
    } else {
        wire::send(stream, local, remote.needs_gid())?;
        wire::receive_done(stream)?;
    }
    Ok(remote)
}

fn play(worker: &mut Worker, players: &mut [Player], waiter: Waiter, all: u64) -> Result<Duration> {
    let started = Instant::now();
    players.iter_mut().try_for_each(|player| player.start(worker))?;
    while players.iter().any(|player| player.exchanges() < all) {
        let done = waiter.until(|| waiter.done(worker))?;
        let player = players.iter_mut().find(|player| Some(player.qp) == done.qp());
        player.context("a completion of another queue pair")?.advance(worker, done)?;
    }
    Ok(started.elapsed())
}

fn show(label: &str, end: &Endpoint) -> Result<()> {
    let (lid, qp, psn, gid) = (end.lid(), end.qp_num(), end.psn(), end.gid());
    output::line(format_args!("  {label} LID {lid:#06x}, QPN {qp:#08x}, PSN {psn:#08x}, GID {gid}"))
}

/// The first two lines are those of the C program, which scripts read.
fn summarize(rules: Rules, elapsed: Duration) -> Result<()> {
    let (seconds, count) = (elapsed.as_secs_f64(), rules.exchanges);
    let bytes = 2 * rules.size as u128 * u128::from(count);
    let (mbits, micros) = (bytes as f64 * 8e-6 / seconds, seconds * 1e6 / count as f64);
    output::line(format_args!("{bytes} bytes in {seconds:.2} seconds = {mbits:.2} Mbit/sec"))?;
    output::line(format_args!("{count} iters in {seconds:.2} seconds = {micros:.2} usec/iter"))?;
    if rules.check {
        output::line("every byte that arrived was right")?;
    }
    Ok(())
}
