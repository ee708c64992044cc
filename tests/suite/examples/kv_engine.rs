//! The reference program `kv-engine`: as two processes, and its engine in this one for exact faults.

#[path = "../../../examples/kv-engine/src/engine/mod.rs"]
mod engine;

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_verbs::prelude::*;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use verbs_sim::{Device, LiveObject, ObjectKind};

use super::listening_on;
use crate::capability::Capability::{Direct, Sim};
use crate::fixture::{MOMENT, assert_same, pattern, region_of, worker_on};
use crate::harness::{Env, Launch, Process, Result, free_port, heap_bytes, test};
use crate::tokio::{assert_idle, load::descriptors, run};
use engine::{Engine, Source};

/// Starts one side. On the simulator it has three NICs, of which the last two are beside its GPU, and
/// `fault` is an option of the nearest.
fn start(env: &Env, role: &str, port: u16, fault: &str, rest: &[&str]) -> Process {
    let mut command = env.command(env.plan().programs.join("kv-engine"));
    command.args([role, &format!("127.0.0.1:{port}")]).args(rest);
    command
        .args(env.has(Direct).then_some("--direct"))
        .args((!env.has(Sim)).then_some("--host-memory"));
    let machine = |nic| {
        let switch = "pci=10-01.0/11-00.0";
        format!(
            "{nic}:pci=80-01.0:numa=1,{nic}:{switch}/12-00.0/13-00.0{fault},{nic}:{switch}/12-01.0/14-00.0,gpu:{switch}/12-02.0/15-00.0"
        )
    };
    command.envs(env.plan().simulate.as_ref().map(|nic| ("VERBS_SIM", machine(nic)))).start()
}

fn start_sender(env: &Env, port: u16, fault: &str) -> Process {
    let sender = start(env, "send", port, fault, &[]);
    listening_on(&sender);
    sender
}

const VERIFIED: &str = "verified 80 transfers of 16 pages\n";

test!(it_moves_every_page_over_the_nearest_nics_and_then_idles, Rdma);
fn it_moves_every_page_over_the_nearest_nics_and_then_idles(env: &Env) -> Result {
    let port = free_port();
    let sender = start_sender(env, port, "");
    let printed = start(env, "fetch", port, "", &[]).succeed();
    assert!(printed.ends_with(VERIFIED), "{printed}");
    let nics: Vec<_> = printed
        .lines()
        .filter_map(|line| line.strip_prefix("using ")?.rsplit('_').next())
        .collect();
    assert!(nics == ["1", "2"] || !env.has(Sim), "{printed}");
    assert!(!sender.stderr().contains("fails over"));
    assert_idle(&sender)
}

test!(it_survives_a_port_that_goes_down_and_a_nic_that_is_removed_on_either_side, Sim, Rdma);
fn it_survives_a_port_that_goes_down_and_a_nic_that_is_removed_on_either_side(env: &Env) {
    let faults = [":port-down-after=203", ":remove-after=203"];
    let runs =
        faults.into_iter().flat_map(|fault| [(fault, ""), ("", fault)]).map(|(near, far)| {
            let port = free_port();
            (start_sender(env, port, near), start(env, "fetch", port, far, &[]))
        });
    for (sender, receiver) in runs.collect::<Vec<_>>() {
        assert!(receiver.succeed().ends_with(VERIFIED));
        assert!(sender.stderr().contains("fails over"), "the fault did not strike");
    }
}

test!(each_side_goes_on_when_the_other_is_killed_and_starts_again, Sim, Rdma);
fn each_side_goes_on_when_the_other_is_killed_and_starts_again(env: &Env) {
    let (port, endless) = (free_port(), ["--rounds", "1000000"]);
    let (first, receiver) = (start_sender(env, port, ""), start(env, "fetch", port, "", &endless));
    receiver.wait_for_output("round 3\n");
    first.kill();
    let (second, goal) = (start_sender(env, port, ""), receiver.stdout().lines().count() + 3);
    receiver.wait_for_output(&format!("round {goal}\n"));
    assert_eq!(receiver.kill().stderr, "");
    assert!(start(env, "fetch", port, "", &[]).succeed().ends_with(VERIFIED));
    second.wait_for_output("127.0.0.1:");
}

const PAGE: usize = 64;

/// An engine on two new NICs.
fn host(env: &Env, bytes: &[u8]) -> Result<([Device; 2], Arc<Engine>, Region)> {
    let nics = [env.another_sim(|nic| nic)?, env.another_sim(|nic| nic)?];
    let open = |nic: &Device| worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 1024);
    let workers = nics.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let cache = region_of(workers[0].pd(), bytes, Access::REMOTE_WRITE)?;
    Ok((nics, Engine::new(workers, &cache, PAGE)?, cache))
}

async fn listen(engine: Arc<Engine>) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(Arc::clone(&engine).serve(socket));
        }
    });
    Ok(address)
}

test!(a_repeated_immediate_value_does_not_pass_for_the_other_stripe, Sim, Rdma);
fn a_repeated_immediate_value_does_not_pass_for_the_other_stripe(env: &Env) -> Result {
    run(async {
        let (bytes, pages) = (pattern(1, 2 * PAGE), [0, 1]);
        let ((nics, sender, _), (_nics, receiver, cache)) =
            (host(env, &bytes)?, host(env, &[0; 2 * PAGE])?);
        let source = Source::new(&receiver, listen(sender).await?);
        source.fetch(&[], &[]).await?.released().await;
        // The first stripe lands, which its sender never learns. The second is not sent yet.
        nics[0].hold_completions();
        nics[1].pause();
        let mut fetch = std::pin::pin!(source.fetch(&pages, &pages));
        while cache.to_vec(..PAGE)? != bytes[..PAGE] {
            assert!(tokio::time::timeout(MOMENT / 5, &mut fetch).await.is_err());
        }
        assert!(tokio::time::timeout(MOMENT, &mut fetch).await.is_err());
        cache.write(0, &[0; PAGE])?;
        nics[0].remove();
        nics[1].resume();
        fetch.await?.released().await;
        assert_same(&cache.to_vec(..)?, &bytes);

        // Nor does the repeat count for the next transfer.
        nics[1].pause();
        assert!(tokio::time::timeout(MOMENT, source.fetch(&pages, &pages)).await.is_err());
        nics[1].resume();
        let refusal = source.fetch(&[2], &[0]).await.err().expect("there is no such page");
        assert!(refusal.to_string().contains("not within"), "{refusal}");
        Ok(())
    })
}

test!(many_peers_and_cancelled_transfers_leave_nothing_behind, Sim, Rdma, !Memcheck);
fn many_peers_and_cancelled_transfers_leave_nothing_behind(env: &Env) -> Result {
    run(async {
        let bytes = pattern(1, 80 * PAGE);
        let ((near, sender, _), (far, receiver, cache)) =
            (host(env, &bytes)?, host(env, &[0; 80 * PAGE])?);
        let (address, mut marks) = (listen(sender).await?, Vec::with_capacity(4));
        // libmlx5 keeps the doorbell pages that it has asked for.
        let is_ours = |it: &LiveObject| !matches!(it.kind, ObjectKind::Vendor(_));
        let objects =
            || near.iter().chain(&far).flat_map(Device::live_objects).filter(is_ours).count();
        let at_rest = objects();
        for _ in 0..4 {
            let mut tasks = JoinSet::new();
            for peer in 0..10 {
                let source = Arc::new(Source::new(&receiver, address));
                for page in 8 * peer..8 * peer + 8 {
                    let source = Arc::clone(&source);
                    tasks.spawn(async move {
                        source.fetch(&[page], &[page]).await?.released().await;
                        crate::tokio::handle::start(std::pin::pin!(source.fetch(&[page], &[page])));
                        anyhow::Ok(())
                    });
                }
            }
            tasks.join_all().await.into_iter().collect::<Result>()?;
            assert_same(&cache.to_vec(..)?, &bytes);
            // The listener and the engines' own tasks remain.
            let metrics = tokio::runtime::Handle::current().metrics();
            while objects() > at_rest || metrics.num_alive_tasks() > 9 {
                tokio::time::sleep(MOMENT / 10).await;
            }
            marks.push((heap_bytes(), descriptors()?));
        }
        assert!(marks[3].0 < marks[1].0 + (32 << 10) && marks[3].1 == marks[1].1, "{marks:?}");
        Ok(())
    })
}

test!(a_fetch_outlasts_a_sender_that_dies_as_a_session_starts, Sim, Rdma);
fn a_fetch_outlasts_a_sender_that_dies_as_a_session_starts(env: &Env) -> Result {
    run(async {
        let bytes = pattern(1, PAGE);
        let ((_near, sender, _), (_far, receiver, cache)) =
            (host(env, &bytes)?, host(env, &[0; PAGE])?);
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let source = Source::new(&receiver, listener.local_addr()?);
        tokio::spawn(async move {
            drop(listener.accept().await?);
            sender.serve(listener.accept().await?.0).await
        });
        source.fetch(&[0], &[0]).await?.released().await;
        assert_same(&cache.to_vec(..)?, &bytes);
        Ok(())
    })
}

test!(a_sender_outlasts_a_lack_of_descriptors, Sim, Rdma, !Memcheck);
fn a_sender_outlasts_a_lack_of_descriptors(env: &Env) -> Result {
    let port = free_port();
    let sender = start_sender(env, port, "");
    let (pid, mut usual) = (sender.id() as i32, libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    let set_limit = |new: *const libc::rlimit, old: *mut libc::rlimit| {
        // SAFETY: the process is this test's child, and each pointer is null or to a live local.
        assert_eq!(unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, new, old) }, 0);
    };
    set_limit(std::ptr::null(), &mut usual);
    set_limit(&libc::rlimit { rlim_cur: 16, ..usual }, std::ptr::null_mut());
    let flood: Vec<_> =
        (0..16).map(|_| std::net::TcpStream::connect(("127.0.0.1", port))).collect();
    sender.wait_for_output("Too many open files");
    drop(flood);
    set_limit(&usual, std::ptr::null_mut());
    assert!(start(env, "fetch", port, "", &["--rounds", "1"]).succeed().contains("verified"));
    Ok(())
}
