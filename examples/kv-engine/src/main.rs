//! Drives the engine with pages of known contents, and checks every byte. See `README.md`.

#![forbid(unsafe_code)]

mod engine;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions};
use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::topology::{self, PciAddress};
use rdma_verbs::{Access, Device, DmaBuf, ProtectionDomain, Region, Worker};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use engine::{Engine, Source};

/// Moves pages between two caches over two NICs, on RC or SRD
#[derive(Parser, Clone)]
struct Args {
    role: Role,
    /// Where the sender listens
    address: SocketAddr,
    /// Use the NICs nearest to this PCI address [default: the first accelerator's, or any NICs]
    #[arg(long)]
    gpu: Option<PciAddress>,
    /// Write the NIC's rings without the vendor's library
    #[arg(long)]
    direct: bool,
    /// Keep the cache in host memory, not in a stand-in for a dma-buf that only the simulator takes
    #[arg(long)]
    host_memory: bool,
    /// How many tasks fetch at once
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..=4096))]
    tasks: u32,
    /// How many transfers each task makes
    #[arg(long, default_value_t = 10)]
    rounds: u32,
    /// How many pages each transfer has
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=65536))]
    pages: u32,
}

#[derive(ValueEnum, Clone, Copy)]
enum Role {
    Send,
    Fetch,
}

const PAGE_LEN: usize = 4096;
const SENDERS_PAGES: u32 = 256;

/// What the sender has in a page.
fn contents(page: u32) -> Vec<u8> {
    let mut bytes = vec![0; PAGE_LEN];
    fastrand::Rng::with_seed(page.into()).fill(&mut bytes);
    bytes
}

/// How the CPU reaches the cache. A real engine would ask its GPU.
enum Cache {
    File(File),
    Host(Region),
}

impl Cache {
    fn write(&self, page: u32, bytes: &[u8]) -> Result<()> {
        match self {
            Self::File(file) => Ok(file.write_all_at(bytes, page as u64 * PAGE_LEN as u64)?),
            Self::Host(region) => Ok(region.write(page as usize * PAGE_LEN, bytes)?),
        }
    }

    fn read(&self, page: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; PAGE_LEN];
        match self {
            Self::File(file) => file.read_exact_at(&mut bytes, page as u64 * PAGE_LEN as u64)?,
            Self::Host(region) => region.read(page as usize * PAGE_LEN, &mut bytes)?,
        }
        Ok(bytes)
    }
}

fn new_worker(nic: &Device, is_direct: bool) -> rdma_verbs::Result<Worker> {
    println!("using {}", nic.name());
    let (ctx, size) = (&nic.open()?, 4096);
    let pd = &ctx.alloc_pd()?;
    match (is_direct, EfaContext::is_supported(nic)) {
        (false, _) => Worker::new(pd, ctx.create_cq(size)?),
        (true, true) => Worker::new(pd, EfaCq::new(ctx, EfaCqOptions::new(size).direct())?),
        (true, false) => Worker::new(pd, Mlx5Cq::new(ctx, Mlx5CqOptions::new(size).direct())?),
    }
}

/// Starts an engine on the two NICs that are nearest to the GPU, with a cache of that many pages.
fn open(args: &Args, pages: u32, access: Access) -> Result<(Arc<Engine>, Cache)> {
    let first_gpu = || topology::accelerators().ok()?.first().map(|gpu| gpu.address);
    let nics: Vec<Device> = match args.gpu.or_else(first_gpu) {
        Some(gpu) => topology::by_distance(gpu)?.into_iter().map(|(nic, _)| nic).collect(),
        None => Device::list()?,
    };
    let workers = nics.iter().take(2).map(|nic| new_worker(nic, args.direct));
    let workers = workers.collect::<Result<Vec<_>, _>>()?;
    let (pd, len) = (workers.first().context("there is no NIC")?.pd(), pages as usize * PAGE_LEN);
    let (region, cache) = if args.host_memory {
        let region = pd.alloc_region(len, access)?;
        (region.clone(), Cache::Host(region))
    } else {
        let file = File::from(rustix::fs::memfd_create("cache", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.set_len(len as u64)?;
        let dma_buf = DmaBuf::new(file.as_fd(), 0, len).keep_descriptor();
        (Region::from_dma_buf(pd, dma_buf, access)?, Cache::File(file))
    };
    Ok((Engine::new(workers, &region, PAGE_LEN)?, cache))
}

async fn send(args: Args) -> Result<()> {
    let (engine, cache) = open(&args, SENDERS_PAGES, Access::empty())?;
    (0..SENDERS_PAGES).try_for_each(|page| cache.write(page, &contents(page)))?;
    let listener = TcpListener::bind(args.address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let accepted = listener.accept().await.inspect_err(|error| eprintln!("{error}"));
        let Ok((socket, peer)) = accepted else {
            // Descriptors may have run out, which is no reason to end the other sessions.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let session = Arc::clone(&engine).serve(socket);
        tokio::spawn(async move {
            session.await.inspect_err(|end| eprintln!("{peer}: {:?}", end.to_string()))
        });
    }
}

async fn fetch(args: Args) -> Result<()> {
    let (engine, cache) = open(&args, args.tasks * args.pages, Access::REMOTE_WRITE)?;
    let (shared, mut tasks) =
        (Arc::new((Source::new(&engine, args.address), cache)), JoinSet::new());
    for task in 0..args.tasks {
        let shared = Arc::clone(&shared);
        tasks.spawn(async move {
            let (source, cache) = &*shared;
            let mut to: Vec<u32> = (0..args.pages).map(|nth| nth * args.tasks + task).collect();
            for round in 1..=args.rounds {
                let from: Vec<u32> = to.iter().map(|_| fastrand::u32(..SENDERS_PAGES)).collect();
                fastrand::shuffle(&mut to);
                to.iter().try_for_each(|&page| cache.write(page, &[0; PAGE_LEN]))?;
                let mut landed = source.fetch(&from, &to).await.context("cannot fetch")?;
                for (&from, &to) in from.iter().zip(&to) {
                    ensure!(
                        cache.read(to)? == contents(from),
                        "page {to} differs from the sender's {from}"
                    );
                }
                landed.released().await;
                if task == 0 {
                    println!("round {round}");
                }
            }
            Ok(())
        });
    }
    while let Some(result) = tasks.join_next().await {
        result??;
    }
    println!(
        "verified {} transfers of {} pages",
        u64::from(args.tasks) * u64::from(args.rounds),
        args.pages
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    match args.role {
        Role::Send => send(args).await,
        Role::Fetch => fetch(args).await,
    }
}
