//! Runs the server, or many clients that check every byte. See `README.md`.

#![forbid(unsafe_code)]

mod rpc;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use rdma_verbs::cm::Listener;
use rdma_verbs::{Context, Worker, WorkerHandle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use rpc::client::Client;

/// A store of values that the server reads from and writes to its clients' memory
#[derive(Parser, Clone, Copy)]
struct Args {
    role: Role,
    /// The server's address, which is that of an RDMA device. VERBS_DEVICE chooses among several
    address: SocketAddr,
    /// How long a call may take, in seconds
    #[arg(long, default_value_t = 10)]
    timeout: u64,
    /// How many clients connect
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..=1000))]
    clients: u32,
    /// How many values each client stores and fetches back
    #[arg(long, default_value_t = 3)]
    rounds: u32,
}

#[derive(ValueEnum, Clone, Copy)]
enum Role {
    /// Serve until SIGTERM or SIGINT, and then finish the calls that have arrived
    Serve,
    Call,
}

async fn serve(args: Args, ctx: Context) -> Result<()> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = Listener::bind(args.address)?;
    println!("listening on {}", listener.local_addr());
    let shutdown = async {
        tokio::select! { _ = term.recv() => {}, _ = int.recv() => {} }
    };
    rpc::server::serve(&ctx, listener, Duration::from_secs(args.timeout), shutdown).await?;
    println!("drained");
    Ok(())
}

async fn call(args: Args, ctx: Context) -> Result<()> {
    let worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(2 * args.clients)?)?.spawn();
    let connecting: JoinSet<_> = (0..args.clients).map(|_| connect(worker.clone(), args)).collect();
    let clients = connecting.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    println!("connected {} clients", clients.len());
    let checking: JoinSet<_> = clients.into_iter().map(|client| check(client, args)).collect();
    checking.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("verified {} values", u64::from(args.clients) * u64::from(args.rounds));
    Ok(())
}

async fn connect(worker: WorkerHandle, args: Args) -> Result<Client> {
    Client::connect(&worker, args.address, Duration::from_secs(args.timeout)).await
}

async fn check(mut client: Client, args: Args) -> Result<()> {
    let (key, mut rng) = (fastrand::u64(..), fastrand::Rng::new());
    for _ in 0..args.rounds {
        let mut value = vec![0; rng.usize(1..=16 << 10)];
        rng.fill(&mut value);
        client.put(key, &mut value).await?;
        let mut copy = vec![0; 16 << 10];
        let len = client.get(key, &mut copy).await?;
        ensure!(copy.get(..len) == Some(&value[..]), "a value has come back changed");
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (args, ctx) = (Args::parse(), Context::open_first()?);
    match args.role {
        Role::Serve => serve(args, ctx).await,
        Role::Call => call(args, ctx).await,
    }
}
