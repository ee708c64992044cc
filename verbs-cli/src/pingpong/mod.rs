//! `verbs pingpong`: the other end of rdma-core's `ibv_rc_pingpong`, or of itself.

mod player;
mod wire;

use std::net::TcpStream;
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

    /// The slot of the local GID, in place of --gid
    #[arg(short, long, value_name = "INDEX", conflicts_with = "gid")]
    gid_idx: Option<u8>,

    /// The service level [default: VERBS_SERVICE_LEVEL, or 0]
    #[arg(short = 'l', long, value_name = "LEVEL", value_parser = value_parser!(u8).range(..16))]
    sl: Option<u8>,

    /// Check every byte that arrives; give it to the client too. --loopback always checks
    #[arg(short, long)]
    chk: bool,
}

impl Args {
    fn path(&self, nic: &Nic) -> Path {
        // The C program's messages carry no MTU, so its default must be ours.
        let mtu = self.mtu.or(Some(Mtu::B1024.min(nic.port.active_mtu)));
        Path { gid_index: self.gid_idx, mtu, service_level: self.sl }
    }

    fn rules(&self) -> Rules {
        Rules {
            size: self.size as usize,
            exchanges: self.iters,
            receives: affordable_receives(self.rx_depth, self.size.into()),
            check: self.chk || self.peer.loopback,
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut nic = Nic::open(&args.device)?;
    let (mut worker, mut players) = set_up(args, &nic)?;
    // This end finds what is wrong with its own flags before it looks for the other.
    let local = worker.endpoint(players[0].qp)?;
    let remote = if let [client, server] = &players[..] {
        show_local(&nic, &local)?;
        let remote = worker.endpoint(server.qp)?;
        worker.connect(client.qp, &remote)?;
        worker.connect(server.qp, &local)?;
        remote
    } else {
        // That queue pair has its GID, and the connection may suggest another.
        drop((worker, players));
        let stream = tcp::meet(&args.peer)?;
        nic = nic.towards(&stream, &args.path(&nic))?;
        (worker, players) = set_up(args, &nic)?;
        let (qp, timeout) = (players[0].qp, args.peer.timeout);
        let end = End { nic: &nic, worker: &mut worker, qp, stream, timeout, like: local };
        if args.peer.host.is_some() { end.call()? } else { end.answer()? }
    };
    show("remote address:", &remote)?;

    let waiter = Waiter::new(&args.peer, &nic.context);
    let elapsed = play(&mut worker, &mut players, waiter, args.iters).with_context(|| {
        let over = players.iter().map(Player::exchanges).min().unwrap_or(0);
        format!("after {over} of {} exchanges", args.iters)
    })?;
    worker.close()?;
    summarize(args.rules(), elapsed)
}

/// A worker with the ends that this process plays, not yet connected.
fn set_up(args: &Args, nic: &Nic) -> Result<(Worker, Vec<Player>)> {
    let (spec, rules) = (nic.on_path(nic.reliable(), &args.path(nic))?, args.rules());
    let roles: &[Role] = match (args.peer.loopback, &args.peer.host) {
        (true, _) => &[Role::Client, Role::Server],
        (false, Some(_)) => &[Role::Client],
        (false, None) => &[Role::Server],
    };
    let cq = Waiter::new(&args.peer, &nic.context).cq((rules.receives + 1) * roles.len() as u32);
    let mut worker = Worker::new(&nic.context.alloc_pd()?, nic.context.create_cq(cq)?)?;
    let players = roles.iter().map(|&role| Player::new(&mut worker, spec.clone(), role, rules));
    let players = players.collect::<Result<_>>()?;
    Ok((worker, players))
}

/// A queue pair that is to be connected to another process's.
struct End<'a> {
    nic: &'a Nic,
    worker: &'a mut Worker,
    qp: QpId,
    stream: TcpStream,
    timeout: Duration,
    /// An endpoint of the same transport and link.
    like: Endpoint,
}

impl End<'_> {
    /// Connects as the client, and returns the server's endpoint.
    fn call(mut self) -> Result<Endpoint> {
        self.announce(self.like.needs_gid())?;
        let remote = self.connect()?;
        wire::send_done(self.stream())?;
        Ok(remote)
    }

    /// Connects as the server, which takes the GID that routes to the client's.
    fn answer(mut self) -> Result<Endpoint> {
        let remote = self.connect()?;
        self.announce(remote.needs_gid())?;
        wire::receive_done(self.stream())?;
        Ok(remote)
    }

    fn stream(&self) -> tcp::Timed<'_> {
        tcp::Timed::new(&self.stream, self.timeout)
    }

    fn announce(&self, with_gid: bool) -> Result<()> {
        let local = self.worker.endpoint(self.qp)?;
        show_local(self.nic, &local)?;
        wire::send(self.stream(), &local, with_gid)
    }

    fn connect(&mut self) -> Result<Endpoint> {
        let transport = self.like.transport();
        let remote = wire::receive(self.stream(), transport).context("no address came")?;
        ensure!(
            remote.needs_gid() || !self.like.needs_gid() || transport != Transport::Rc,
            "the peer gave no GID, and this end needs one: run the peer with -g"
        );
        self.worker.connect(self.qp, &remote)?;
        Ok(remote)
    }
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

fn show_local(nic: &Nic, local: &Endpoint) -> Result<()> {
    output::line(format_args!("  device:         {nic}, {}", local.transport()))?;
    show("local address: ", local)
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
