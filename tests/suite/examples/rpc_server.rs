//! The reference program `rpc-server`: as two processes, and in this one against clients that misbehave.

#[path = "../../../examples/rpc-server/src/rpc/mod.rs"]
mod rpc;

use std::net::SocketAddr;
use std::time::Duration;

use rdma_verbs::WorkerHandle;
use rdma_verbs::cm::{Connection, ConnectionEvent, Connector, Listener};
use rdma_verbs::prelude::*;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::listening_on;
use crate::fixture::{MOMENT, PATIENCE, READ_WRITE, pattern, worker};
use crate::harness::{Env, Launch, Process, Result, test};
use crate::tokio::{assert_idle, run};
use crate::worker::stop::live_qps;
use rpc::client::Client;
use rpc::{Request, Verb};

fn start(env: &Env, role: &str, address: &str, rest: &[&str]) -> Process {
    let mut command = env.command(env.plan().programs.join("rpc-server"));
    command.envs(env.plan().device.as_ref().map(|name| ("VERBS_DEVICE", name)));
    command.args([role, address, "--timeout", "100"]).args(rest).start()
}

test!(it_serves_200_clients_idles_and_drains, IpAddress, Srq; slow());
fn it_serves_200_clients_idles_and_drains(env: &Env) -> Result {
    let server = start(env, "serve", &SocketAddr::from((env.addresses()[0], 0)).to_string(), &[]);
    let address = listening_on(&server);
    let printed = start(env, "call", &address, &["--rounds", "1"]).succeed();
    assert_eq!(printed, "connected 200 clients\nverified 200 values\n");
    assert_idle(&server)?;

    let busy = start(env, "call", &address, &["--clients", "8", "--rounds", "1000000"]);
    busy.wait_for_output("connected");
    // SAFETY: the process is this test's child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(server.id() as i32, libc::SIGTERM) }, 0);
    assert!(server.succeed().ends_with("drained\n"));
    assert!(busy.wait().stderr.contains("the connection has ended"));
    Ok(())
}

/// A server in this process, and a worker for its clients.
struct Rig {
    address: SocketAddr,
    clients: WorkerHandle,
    shutdown: oneshot::Sender<()>,
    server: JoinHandle<Result>,
}

impl Rig {
    fn new(env: &Env, call_timeout: Duration) -> Result<Self> {
        let (ctx, listener) = (env.open()?, Listener::bind((env.addresses()[0], 0).into())?);
        let (address, (shutdown, told)) = (listener.local_addr(), oneshot::channel());
        let told = async { drop(told.await) };
        let server =
            tokio::spawn(
                async move { rpc::server::serve(&ctx, listener, call_timeout, told).await },
            );
        Ok(Self { address, clients: worker(env)?.spawn(), shutdown, server })
    }

    /// Connects without the example's client, and sends `request`. No receive is posted for the reply.
    async fn send_raw(&self, request: &[u8]) -> Result<(QpId, Connection)> {
        let connector = Connector::resolve_async(None, self.address, PATIENCE).await?;
        let qp = self.clients.with(|it| it.create_qp(Rc::new().wait_for_receives()))?;
        let mut connecting = self.clients.with(|it| connector.start((it, qp), &[]))?;
        connecting.answered().await?;
        let connection = self.clients.with(|it| Ok(connecting.finish((it, qp), PATIENCE)))??;
        self.clients.post(qp, Op::send(self.clients.pd().buf_from(request)?)).await?;
        Ok((qp, connection))
    }

    async fn stop(self) -> Result {
        drop(self.shutdown);
        self.server.await?
    }
}

test!(bad_calls_get_a_reason_and_bad_clients_are_cut_off_alone, IpAddress, Srq, Rc);
fn bad_calls_get_a_reason_and_bad_clients_are_cut_off_alone(env: &Env) -> Result {
    run(async {
        let rig =
            Rig::new(env, if env.plan().simulate.is_some() { 20 * MOMENT } else { 60 * MOMENT })?;
        let lent = rig.clients.pd().alloc_region(8, READ_WRITE)?;
        let stuck = Request { verb: Verb::Put, key: 9, lent: lent.remote() }.to_bytes();
        let mut bad = Vec::new();
        for request in [&stuck[..], b"nonsense", &[0; 200]] {
            bad.push(rig.send_raw(request).await?.1);
        }
        let (mut client, mut value) =
            (Client::connect(&rig.clients, rig.address, PATIENCE).await?, pattern(1, 100));
        client.put(1, &mut value).await?;
        for (result, reason) in [
            (client.get(2, &mut vec![0; 100]).await, "no such key"),
            (client.get(1, &mut vec![0; 99]).await, "does not fit"),
            (client.put(1, &mut vec![0; (1 << 20) + 1]).await.map(|()| 0), "at most 1 MiB"),
        ] {
            assert!(result.is_err_and(|error| error.to_string().contains(reason)), "{reason}");
        }
        for mut connection in bad {
            assert_eq!(connection.next_event().await?, ConnectionEvent::Disconnected);
        }
        let mut copy = vec![0; 100];
        assert_eq!((client.get(1, &mut copy).await?, copy), (100, value));
        drop(client);
        rig.stop().await
    })
}

test!(a_shutdown_waits_for_a_call_that_has_begun, IpAddress, Srq, Rc);
fn a_shutdown_waits_for_a_call_that_has_begun(env: &Env) -> Result {
    run(async {
        let rig = Rig::new(env, PATIENCE)?;
        Client::connect(&rig.clients, rig.address, PATIENCE).await?.put(1, &mut vec![7; 8]).await?;
        let (clients, lent) = (rig.clients.clone(), rig.clients.pd().alloc_region(8, READ_WRITE)?);
        let (qp, connection) = rig
            .send_raw(&Request { verb: Verb::Get, key: 1, lent: lent.remote() }.to_bytes())
            .await?;
        while lent.to_vec(..)? != [7; 8] {
            tokio::time::sleep(MOMENT / 10).await;
        }
        let mut stopped = std::pin::pin!(rig.stop());
        assert!(tokio::time::timeout(MOMENT, &mut stopped).await.is_err());
        assert_eq!(
            clients.recv(qp, clients.pd().alloc_buf(64)?).await?.data(),
            [0, 0, 0, 0, 0, 0, 0, 0, 8]
        );
        drop(connection);
        stopped.await
    })
}

test!(a_call_that_times_out_takes_its_memory_back_for_good, IpAddress, Srq, Sim);
fn a_call_that_times_out_takes_its_memory_back_for_good(env: &Env) -> Result {
    run(async {
        let rig = Rig::new(env, PATIENCE)?;
        let mut client = Client::connect(&rig.clients, rig.address, 20 * MOMENT).await?;
        client.put(1, &mut vec![7; 8]).await?;
        // The request arrives, and the server hears of it only after the client has given up.
        env.sim().hold_completions();
        let mut into = vec![1; 8];
        let error = client.get(1, &mut into).await.unwrap_err();
        assert!(error.to_string().contains("timed out"), "{error}");
        env.sim().release_completions();
        tokio::time::sleep(MOMENT).await;
        drop(client);
        rig.stop().await?;
        assert_eq!(into, [1; 8]);
        Ok(())
    })
}

test!(
    a_client_that_is_connected_outlasts_a_lack_of_descriptors,
    IpAddress,
    Srq,
    Rc,
    Sim,
    !Memcheck
);
fn a_client_that_is_connected_outlasts_a_lack_of_descriptors(env: &Env) -> Result {
    run(async {
        let rig = Rig::new(env, PATIENCE)?;
        let (clients, pd) = (&rig.clients, rig.clients.pd());
        let lent = pd.alloc_region(8, READ_WRITE)?;
        let request = Request { verb: Verb::Put, key: 1, lent: lent.remote() }.to_bytes();
        let (qp, connection) = rig.send_raw(&request).await?;
        // The call waits for the reply's receive.
        tokio::time::sleep(MOMENT).await;
        let taken = crate::errors::descriptors::take_descriptors(0);
        for _ in 0..2 {
            clients.recv(qp, pd.alloc_buf(64)?).await?.result()?;
            tokio::time::sleep(MOMENT / 5).await;
            clients.post(qp, Op::send(pd.buf_from(&request)?)).await?.result()?;
        }
        clients.recv(qp, pd.alloc_buf(64)?).await?.result()?;
        drop((taken, connection));
        rig.stop().await
    })
}

test!(
    a_client_that_is_cancelled_keeps_its_vector_and_leaves_no_queue_pair,
    IpAddress,
    Srq,
    Rc,
    Sim
);
fn a_client_that_is_cancelled_keeps_its_vector_and_leaves_no_queue_pair(env: &Env) -> Result {
    run(async {
        let (rig, mut value) = (Rig::new(env, PATIENCE)?, pattern(1, 100));
        let mut client = Client::connect(&rig.clients, rig.address, PATIENCE).await?;
        crate::tokio::handle::start(std::pin::pin!(client.put(1, &mut value)));
        assert_eq!(value, pattern(1, 100));
        assert!(client.put(1, &mut value).await.is_err());
        drop(client);
        let clients = rig.clients.clone();
        rig.stop().await?;
        await_qps(env, 0).await;

        let silent = Listener::bind((env.addresses()[0], 0).into())?;
        tokio::select! {
            _ = Client::connect(&clients, silent.local_addr(), PATIENCE) => panic!("nobody accepts"),
            () = await_qps(env, 1) => {}
        }
        assert_eq!(live_qps(env.sim()), 0);
        Ok(())
    })
}

async fn await_qps(env: &Env, count: usize) {
    while live_qps(env.sim()) != count {
        tokio::time::sleep(MOMENT / 10).await;
    }
}

test!(a_client_believes_no_length_beyond_what_it_lent, IpAddress, Rc, Sim);
fn a_client_believes_no_length_beyond_what_it_lent(env: &Env) -> Result {
    run(async {
        let (worker, mut listener) =
            (worker(env)?.spawn(), Listener::bind((env.addresses()[0], 0).into())?);
        let address = listener.local_addr();
        let liar = async {
            let request = listener.next_request().await?;
            let qp = worker.with(|it| it.create_qp(Rc::new().wait_for_receives()))?;
            let connection = worker.with(|it| request.accept((it, qp), &[]))?;
            worker.recv(qp, worker.pd().alloc_buf(64)?).await?;
            worker.post(qp, Op::send_inline(&[0, 0, 0, 0, 0, 0, 0, 0, 9])).await?;
            anyhow::Ok(connection)
        };
        let call = async {
            anyhow::Ok(
                Client::connect(&worker, address, PATIENCE).await?.get(1, &mut vec![0; 8]).await,
            )
        };
        let error = tokio::try_join!(liar, call)?.1.unwrap_err();
        assert!(error.to_string().contains("9 of 8 bytes"), "{error}");
        Ok(())
    })
}
