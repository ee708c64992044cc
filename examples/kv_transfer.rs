//! Moves scattered pages of a cache to another process, layer by layer, and has it verify them.
//! One binary serves RC and EFA's SRD, on the first device.
//!
//! ```sh
//! kv_transfer receive 127.0.0.1:7471 &
//! kv_transfer send 127.0.0.1:7471
//! ```
//!
//! A third argument, the same on both sides, is the number of layers.
#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rdma_verbs::prelude::*;
use rdma_verbs::{CompCntrOps, CompCntrType, QpSpec, efa};

const PAGE: usize = 64 << 10;
/// The pages in a cache, and how many of them a layer has.
const SLOTS: usize = 64;
const PAGES: usize = 48;
const PATIENCE: Duration = Duration::from_secs(30);

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let result = match (&args[..], args.get(2).map_or(Ok(8), |layers| layers.parse())) {
        (["send", address] | ["send", address, _], Ok(layers)) => send(address, layers),
        (["receive", address] | ["receive", address, _], Ok(layers)) => receive(address, layers),
        _ => Err("usage: kv_transfer send|receive HOST:PORT [LAYERS]".into()),
    };
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

fn send(address: &str, layers: usize) -> Result {
    let ctx = Context::open_first()?;
    let socket = TcpStream::connect(address).map_err(|error| format!("{address}: {error}"))?;
    let mut link = Link::new(&ctx, efa::reliable(&ctx), socket)?;
    let caps = link.worker.qp_caps(link.qp)?;
    let cache = link.worker.pd().alloc_region(SLOTS * PAGE, Access::empty())?;
    let target = RemoteRegion::read_from(&link.socket)?;
    let peer_counts = link.exchange(0)? != 0;

    for layer in 1..=layers {
        link.expect_message()?;
        for page in 0..PAGES {
            let (from, to) = (place(layer, page, 5), place(layer, page, 11));
            cache.write(from, &contents(layer, page))?;
            for at in (0..PAGE).step_by(link.piece) {
                let piece = cache.slice(from + at..from + PAGE.min(at + link.piece))?;
                link.post(Op::write(piece, target.slice(to + at..)?))?;
            }
        }
        if !peer_counts {
            // On SRD the message could overtake the writes, so it waits for their completions.
            if !caps.transport.is_ordered() {
                link.reap_until(1)?;
            }
            link.post(Op::send_inline(&[]))?;
        }
        link.reap_until(0)?; // That includes the peer's answer, after which the pages are free.
        println!("Sent layer {layer} of {layers}.");
    }
    link.finish()
}

fn receive(address: &str, layers: usize) -> Result {
    let ctx = Context::open_first()?;
    let listener = TcpListener::bind(address).map_err(|error| format!("{address}: {error}"))?;
    // A counter of the peer's writes tells when all have landed, in whatever order.
    let counted = CompCntrOps::REMOTE_WRITE;
    let can_count = ctx.comp_cntr_caps().is_ok_and(|caps| caps.ops.contains(counted));
    let counter = can_count.then(|| ctx.create_comp_cntr(CompCntrType::REQUESTS)).transpose()?;
    let spec = counter.iter().fold(efa::reliable(&ctx), |spec, c| spec.comp_cntr(c, counted));
    let transport = spec.transport();

    let mut link = Link::new(&ctx, spec, listener.accept()?.0)?;
    let cache = link.worker.pd().alloc_region(SLOTS * PAGE, Access::REMOTE_WRITE)?;
    cache.remote().write_to(&link.socket)?;
    link.exchange(can_count.into())?;
    let writes = PAGES * PAGE.div_ceil(link.piece);
    let signal = if can_count { "a counter" } else { "a message" };
    println!("Each layer comes over {transport} in {writes} writes, and {signal} tells its end.");

    for layer in 1..=layers {
        match &counter {
            Some(counter) => {
                watch(&link.socket, |t| counter.wait((layer * writes) as u64, t).map(drop))?
            }
            None => link.expect_message().and_then(|()| link.reap_until(0))?,
        }
        for page in 0..PAGES {
            let at = place(layer, page, 11);
            if cache.to_vec(at..at + PAGE)? != contents(layer, page) {
                return Err(format!("page {page} of layer {layer} is wrong").into());
            }
        }
        println!("Verified layer {layer} of {layers}.");
        link.post(Op::send_inline(&[]))?;
        link.reap_until(0)?;
    }
    link.finish()
}

/// A connected queue pair, and the socket over which it was set up.
struct Link {
    worker: Worker,
    qp: QpId,
    socket: TcpStream,
    /// The longest write that both devices take.
    piece: usize,
    /// Requests that are not reported yet.
    pending: usize,
}

impl Link {
    fn new(ctx: &Context, spec: QpSpec, socket: TcpStream) -> Result<Self> {
        let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(64)?)?;
        // A message that comes before its receive is retried for ever, and the socket tells of death.
        let spec = spec.send_depth(32).wait_for_receives().random_qkey();
        let qp = worker.create_qp(spec.gid_hint(socket.local_addr()?))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        worker.endpoint(qp)?.write_to(&socket)?;
        worker.connect(qp, &Endpoint::read_from(&socket)?)?;
        let longest = worker.qp_caps(qp)?.max_rdma_len;
        let mut link = Self { worker, qp, socket, piece: 0, pending: 0 };
        link.piece = link.exchange(longest)?.min(longest).max(1) as usize;
        Ok(link)
    }

    fn exchange(&mut self, mine: u32) -> Result<u32> {
        let mut theirs = [0; 4];
        let result =
            self.socket.write_all(&mine.to_be_bytes()).and(self.socket.read_exact(&mut theirs));
        result.map_err(|error| format!("the peer has gone: {error}"))?;
        Ok(u32::from_be_bytes(theirs))
    }

    fn post(&mut self, op: Op<impl rdma_verbs::Source>) -> Result {
        while !self.worker.has_room(self.qp) {
            self.reap_until(self.pending - 1)?;
        }
        self.pending += 1;
        Ok(self.worker.post(self.qp, op, 0).map_err(broke)?)
    }

    fn expect_message(&mut self) -> Result {
        self.pending += 1;
        Ok(self.worker.recv(self.qp, self.worker.pd().alloc_buf(1)?, 0).map_err(broke)?)
    }

    /// Waits until only `left` requests are pending. All the others must succeed.
    fn reap_until(&mut self, left: usize) -> Result {
        while self.pending > left {
            if let Event::Done(done) = watch(&self.socket, |timeout| self.worker.wait(timeout))? {
                done.result().map_err(broke)?;
                self.pending -= 1;
            }
        }
        Ok(())
    }

    /// Keeps this side's queue pair until the peer has had its last acknowledgement.
    fn finish(mut self) -> Result {
        self.exchange(0).map(drop)
    }
}

/// A broken link shows as a failed request, or as a refused one if that comes first.
fn broke(error: impl std::fmt::Display) -> String {
    format!("the link to the peer broke: {error}")
}

/// Waits in short spans, and looks at the socket between them: nothing on the fabric tells a side
/// that is only waiting that its peer has died.
fn watch<T>(
    socket: &TcpStream,
    mut wait: impl FnMut(Duration) -> rdma_verbs::Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match wait(Duration::from_millis(100)) {
            Err(error) if error.kind() == ErrorKind::TimedOut && started.elapsed() < PATIENCE => {}
            result => return Ok(result?),
        }
        socket.set_nonblocking(true)?;
        let closed = socket
            .peek(&mut [0])
            .map_or_else(|e| e.kind() != io::ErrorKind::WouldBlock, |n| n == 0);
        socket.set_nonblocking(false)?;
        if closed {
            return Err("the peer has gone".into());
        }
    }
}

/// Where a cache keeps a page. An odd `stride` visits each slot once, and the two sides' differ.
fn place(layer: usize, page: usize, stride: usize) -> usize {
    (layer + page * stride) % SLOTS * PAGE
}

/// Gives each word of each page a value of its own, so that a misplaced or stale one is noticed.
fn contents(layer: usize, page: usize) -> Vec<u8> {
    let first = ((layer * PAGES + page) * PAGE) as u64;
    (first..).take(PAGE / 8).flat_map(u64::to_le_bytes).collect()
}
