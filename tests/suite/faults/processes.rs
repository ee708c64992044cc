//! Several processes on one fabric, of which one is killed.

use super::{impatient, status};
use crate::fixture::{READ_WRITE, Reports, assert_same, connect_over, pattern, region_of, worker};
use crate::harness::{Env, Link, Peer, Result, peer, test};
use rdma_verbs::WcStatus;
use rdma_verbs::prelude::*;

const LEN: usize = 256 << 10;

// Serves reads and writes until the test lets it go. It pauses its device when told to.
peer!(serve);
fn serve(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let region = region_of(worker.pd(), &pattern(1, LEN), READ_WRITE)?;
    connect_over(link, &mut worker, impatient(env))?;
    link.send(region.remote().to_bytes())?;
    while link.recv()? == b"pause" {
        env.sim().pause();
        link.send([])?;
    }
    Ok(())
}

struct Server {
    process: Peer,
    qp: QpId,
    memory: RemoteRegion,
}

impl Server {
    fn start(env: &Env, worker: &mut Worker) -> Result<Self> {
        let mut process = env.peer(serve)?;
        let qp = connect_over(&mut process, worker, impatient(env))?;
        let memory = RemoteRegion::from_bytes(&process.recv()?)?;
        Ok(Self { process, qp, memory })
    }

    fn read_and_finish(mut self, worker: &mut Worker) -> Result {
        worker.post(self.qp, Op::read(worker.pd().alloc_buf(LEN)?, self.memory), 0)?;
        assert_same(worker.successes::<1>()?[0].data(), &pattern(1, LEN));
        self.process.send("finish")?;
        self.process.finish()
    }
}

test!(a_killed_peer_fails_each_request_and_its_successor_can_connect, Sim, Rdma);
fn a_killed_peer_fails_each_request_and_its_successor_can_connect(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (mut doomed, bystander) =
        (Server::start(env, &mut worker)?, Server::start(env, &mut worker)?);
    let pool = worker.pd().alloc_pool(8, LEN)?;
    doomed.process.exchange("pause")?;
    for tag in 0..8 {
        let (buf, memory) = (pool.get().expect("one for each"), doomed.memory);
        let op = if tag % 2 == 0 { Op::read(buf, memory) } else { Op::write(buf, memory) };
        worker.post(doomed.qp, op, tag)?;
    }
    worker.stays_quiet()?;
    doomed.process.kill();

    let reports = worker.report_list(8)?;
    let timeouts = [WcStatus::RETRY_EXC_ERR, WcStatus::RESP_TIMEOUT_ERR];
    assert!(timeouts.contains(&status(&reports[0])), "{reports:?}");
    assert!(reports.iter().zip(0..).all(|(done, tag)| done.tag() == tag && !done.is_ok()));
    drop(reports);
    assert_eq!(pool.available(), 8);

    worker.close_qp(doomed.qp)?;
    bystander.read_and_finish(&mut worker)?;
    Server::start(env, &mut worker)?.read_and_finish(&mut worker)?;
    // The successor has swept up after the killed one. What is left is this process's own.
    assert_eq!(std::fs::read_dir(env.scratch())?.flatten().filter(is_sysfs).count(), 1);
    Ok(())
}

fn is_sysfs(entry: &std::fs::DirEntry) -> bool {
    entry.file_name().to_string_lossy().starts_with("verbs-sim")
}

test!(a_peer_that_is_killed_in_mid_stream_leaves_no_half_read_success, Sim, Rdma);
fn a_peer_that_is_killed_in_mid_stream_leaves_no_half_read_success(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let Server { process, qp, memory } = Server::start(env, &mut worker)?;
    let (pool, expected) = (worker.pd().alloc_pool(16, LEN)?, pattern(1, LEN));
    let (mut process, mut posted, mut reported, mut failed) = (Some(process), 0, 0, false);
    while !failed || reported < posted {
        while !failed && let Some(mut buf) = pool.get() {
            buf.fill(0);
            failed = worker.post(qp, Op::read(buf, memory), posted).is_err();
            posted += u64::from(!failed);
        }
        worker.flush();
        if let Some(process) = process.take_if(|_| reported == 8) {
            process.kill();
        }
        let done = worker.report()?;
        reported += 1;
        if done.is_ok() {
            assert_same(done.data(), &expected);
        } else {
            assert!(process.is_none(), "{done:?}");
            failed = true;
        }
    }
    assert_eq!(pool.available(), 16);
    worker.stays_quiet()
}

// Writes to the test's memory until it is killed.
peer!(write_for_ever);
fn write_for_ever(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, impatient(env))?;
    let (from, to) = (region_of(worker.pd(), &[1; LEN], READ_WRITE)?, link.recv()?);
    loop {
        worker.post(qp, Op::write(&from, RemoteRegion::from_bytes(&to)?), 0)?;
        worker.successes::<1>()?;
    }
}

test!(a_killed_writer_leaves_its_target_idle_and_easy_to_close, Sim, Rdma);
fn a_killed_writer_leaves_its_target_idle_and_easy_to_close(env: &Env) -> Result {
    let (mut worker, mut writer) = (worker(env)?, env.peer(write_for_ever)?);
    let region = worker.pd().alloc_region(LEN, READ_WRITE)?;
    let qp = connect_over(&mut writer, &mut worker, impatient(env))?;
    worker.recv(qp, worker.pd().alloc_buf(8)?, 1)?;
    writer.send(region.remote().to_bytes())?;
    crate::harness::eventually("a write lands", || region.load_u64(0).is_ok_and(|word| word != 0));
    writer.kill();

    // As on hardware, a side that sends nothing learns nothing.
    worker.stays_quiet()?;
    worker.close_qp(qp)?;
    assert_eq!(status(&worker.report()?), WcStatus::WR_FLUSH_ERR);
    region.close()?;
    worker.close()?;
    assert_eq!(env.sim().live_objects(), []);
    Ok(())
}
