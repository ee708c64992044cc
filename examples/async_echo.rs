//! An echo server and its clients, as tokio tasks. All waits are cancelled at random, and no
//! message is lost.
//!
//! `async_echo [CLIENTS [IDLE_SECONDS]]`

#![forbid(unsafe_code)]

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::prelude::*;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const MESSAGES: u64 = 20;
const SIZE: usize = 64;

/// A client's endpoint, and where the server puts its own. Between hosts this would be TCP.
type Hello = (Endpoint, oneshot::Sender<Endpoint>);

/// Echoes until no client is left to say hello, and returns how many messages that was.
async fn serve(pd: Pd, clients: u32, mut hellos: mpsc::Receiver<Hello>) -> Result<u64> {
    let mut worker = Worker::new(&pd, pd.context().create_cq(4 * clients)?)?;
    // A client has one message under way, and a buffer is away while it carries an echo.
    let srq = worker.create_srq(&SrqOptions::new(2 * clients))?;
    let pool = pd.alloc_pool(2 * clients as usize, SIZE)?;
    while let Some(buf) = pool.get() {
        worker.recv(srq, buf, 0)?;
    }
    let mut echoed = 0;
    loop {
        tokio::select! {
            hello = hellos.recv() => {
                let Some((theirs, answer)) = hello else { return Ok(echoed) };
                let qp = worker.create_qp(Rc::new().wait_for_receives().send_depth(4).srq(srq))?;
                worker.connect(qp, &theirs)?;
                let _ = answer.send(worker.endpoint(qp)?);
            }
            event = worker.next_event() => {
                let Event::Done(mut done) = event? else { continue };
                let buf = done.take_buf().context("every request here has a buffer")?;
                match (done.kind(), done.qp()) {
                    (OpKind::Recv, Some(qp)) if done.is_ok() => {
                        worker.post(qp, Op::send(buf), 0)?;
                        echoed += 1;
                    }
                    _ => worker.recv(srq, buf, 0)?,
                }
            }
        }
    }
}

/// Checks each echo. Returns its worker, and how many waits it cancelled.
async fn client(pd: Pd, name: u32, server: mpsc::Sender<Hello>) -> Result<(Worker, u64)> {
    let mut worker = Worker::new(&pd, pd.context().create_cq(4)?)?;
    let qp = worker.create_qp(Rc::new().wait_for_receives().send_depth(2).recv_depth(2))?;
    let (answer, theirs) = oneshot::channel();
    server.send((worker.endpoint(qp)?, answer)).await?;
    worker.connect(qp, &theirs.await?)?;

    let mut cancelled = 0;
    for number in 0..MESSAGES {
        let message = format!("message {number} of client {name}");
        worker.recv(qp, pd.alloc_buf(SIZE)?, 0)?;
        worker.post(qp, Op::send(pd.buf_from(message.as_bytes())?), 0)?;
        for _ in 0..2 {
            let event = loop {
                let patience = Duration::from_micros(fastrand::u64(..1 << fastrand::u32(..16)));
                match timeout(patience, worker.next_event()).await {
                    Ok(event) => break event?,
                    Err(_) => cancelled += 1,
                }
            };
            let done = event.into_done().context("RC has no other events")?;
            done.result()?;
            ensure!(done.data() == message.as_bytes(), "{message} came back wrong");
        }
    }
    Ok((worker, cancelled))
}

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |a| a.parse());
    let (clients, idle): (u32, u32) = (argument(1, 100)?, argument(2, 0)?);
    let pd = Context::open_first()?.alloc_pd()?;

    let (hello, hellos) = mpsc::channel(16);
    let server = tokio::spawn(serve(pd.clone(), clients, hellos));
    let tasks: JoinSet<_> = (0..clients).map(|n| client(pd.clone(), n, hello.clone())).collect();
    let finished = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let cancelled: u64 = finished.iter().map(|(_, cancelled)| cancelled).sum();
    println!("{clients} clients got {MESSAGES} echoes each, and cancelled {cancelled} waits");

    sleep(Duration::from_secs(idle.into())).await;
    drop(hello);
    println!("the server echoed {} messages", server.await??);
    Ok(())
}
