//! libefa before rdma-core 46, which reports a newer peer's write with an immediate value as a message.

use super::*;
use crate::harness::{Link, peer, test};
use crate::worker::rings::with_message;
use rdma_verbs::{Bufs, RingOptions};

const SECRET: u8 = b's';
/// The length of each write, and the capacities of the receive that it uses up.
const CASES: [(usize, &[usize]); 7] =
    [(40, &[64]), (8, &[64]), (100, &[64]), (40, &[3, 0, 64]), (40, &[0]), (7, &[64]), (0, &[64])];

test!(a_write_with_an_immediate_value_exposes_no_old_byte, Efa, Sim, !Rdma; has_newest_peer());
fn a_write_with_an_immediate_value_exposes_no_old_byte(env: &Env) -> Result {
    let (mut writer, mut worker) = (env.newest_peer(write_and_send)?, worker(env)?);
    let qp = connect_over(&mut writer, &mut worker, Srd::new().recv_sge(3).into())?;
    let inbox = worker.pd().alloc_region(100, Access::REMOTE_WRITE)?;
    writer.send(inbox.remote().to_bytes())?;
    let mut receive = |capacities: &[usize]| -> Result<Done> {
        let used = |&len: &usize| worker.pd().buf_from(&vec![SECRET; len]);
        let bufs = capacities.iter().map(used).collect::<Result<Bufs, _>>()?;
        worker.recv(qp, bufs, 0)?;
        writer.exchange([])?;
        worker.successes().map(|[done]| done)
    };

    for (len, capacities) in CASES {
        let done = receive(capacities)?;
        assert_eq!((done.len(), done.imm()), (len, Some(1)));
        assert_eq!(inbox.to_vec(..len)?, pattern(len as u64, len));
        if len >= 8 {
            assert_eq!(done.kind(), OpKind::RecvWrite);
            assert!(done.into_bufs().all(|buf| buf.is_empty()));
        } else {
            assert!(len == 0 || done.data().iter().any(|&byte| byte != SECRET));
        }

        let done = receive(&[2, 100])?;
        assert_eq!((done.kind(), done.imm()), (OpKind::Recv, Some(2)));
        let bytes: Vec<u8> = done.into_bufs().flat_map(|buf| buf.to_vec()).collect();
        assert_eq!(bytes, pattern(len as u64, len));
    }
    writer.finish()
}

test!(a_receive_into_a_region_tells_a_write_from_a_message_too, Efa, Sim, !Rdma; has_newest_peer());
fn a_receive_into_a_region_tells_a_write_from_a_message_too(env: &Env) -> Result {
    let (mut writer, mut worker) = (env.newest_peer(write_and_send)?, worker(env)?);
    let qp = connect_over(&mut writer, &mut worker, Srd::new().into())?;
    let (inbox, into) = (
        worker.pd().alloc_region(100, Access::REMOTE_WRITE)?,
        worker.pd().alloc_region(100, Access::LOCAL_WRITE)?,
    );
    writer.send(inbox.remote().to_bytes())?;
    for (len, _) in CASES {
        let [write, message] = [(); 2].map(|()| -> Result<_> {
            into.write(0, &[SECRET; 100])?;
            worker.recv_into(qp, &into, 0)?;
            writer.exchange([])?;
            Ok((worker.successes::<1>()?[0].kind(), into.to_vec(..)?))
        });
        assert!(len < 8 || write? == (OpKind::RecvWrite, vec![SECRET; 100]));
        assert_eq!(
            message?,
            (OpKind::Recv, [pattern(len as u64, len), vec![SECRET; 100 - len]].concat())
        );
    }
    writer.finish()
}

test!(a_ring_exposes_no_earlier_message_either, Efa, Sim, !Rdma; has_newest_peer());
fn a_ring_exposes_no_earlier_message_either(env: &Env) -> Result {
    let (mut writer, mut worker) = (env.newest_peer(write_and_send)?, worker(env)?);
    let qp = connect_over(&mut writer, &mut worker, Srd::new().into())?;
    let mut ring = worker.create_ring(qp, RingOptions::new(100).depth(1))?;
    let inbox = worker.pd().alloc_region(100, Access::REMOTE_WRITE)?;
    writer.send(inbox.remote().to_bytes())?;
    let mut receive = || -> Result<_> {
        assert!(ring.next(&mut worker)?.is_none());
        writer.exchange([])?;
        with_message(&mut worker, &mut ring, |_, got| (got.kind(), got.data().to_vec()))
    };
    let mut earlier = Vec::new();
    for (len, _) in CASES {
        let (kind, bytes) = receive()?;
        assert!(len < 8 || (kind, bytes.len()) == (OpKind::RecvWrite, 0));
        assert!(bytes.is_empty() || !earlier.starts_with(&bytes));
        earlier = pattern(len as u64, len);
        assert_eq!(receive()?, (OpKind::Recv, earlier.clone()));
    }
    writer.finish()
}

test!(a_message_that_is_too_long_for_a_ring_does_not_pass_for_a_write, Efa);
fn a_message_that_is_too_long_for_a_ring_does_not_pass_for_a_write(env: &Env) -> Result {
    for (buf_len, len) in [(0, 4), (16, 32)] {
        let Pair { mut worker, pd, a, b } = Pair::new(env)?;
        let mut ring = worker.create_ring(b, RingOptions::new(buf_len))?;
        worker.post(a, Op::send(pd.buf_from(&pattern(1, len))?).with_imm(1), 0)?;
        assert!(!with_message(&mut worker, &mut ring, |_, got| got.is_ok())?);
    }
    Ok(())
}

peer!(write_and_send);
fn write_and_send(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, Srd::new().into())?;
    let inbox = RemoteRegion::from_bytes(&link.recv()?)?;
    for (len, _) in CASES {
        let bytes = worker.pd().buf_from(&pattern(len as u64, len))?;
        link.exchange([])?;
        worker.post(qp, Op::write(bytes, inbox).with_imm(1), 0)?;
        let [done] = worker.successes()?;
        link.exchange([])?;
        worker.post(qp, Op::send(done.into_bufs()).with_imm(2), 0)?;
        worker.successes::<1>()?;
    }
    Ok(())
}

test!(a_release_that_would_skip_a_barrier_keeps_its_lock, Efa, Sim, RdmaCore65, !Direct, !Memcheck);
fn a_release_that_would_skip_a_barrier_keeps_its_lock(env: &Env) -> Result {
    let real = rdma_verbs::Library::system()?.path().expect("libibverbs is a file");
    for (release, keeps_lock) in [("60.0", true), ("60.1", false)] {
        // The release is read from the file's name.
        let directory = tempfile::tempdir()?;
        let renamed = directory.path().join(format!("libibverbs.so.1.15.{release}"));
        std::fs::copy(real, &renamed)?;
        std::os::unix::fs::symlink(renamed, directory.path().join("libibverbs.so.1"))?;
        let path = std::env::join_paths([Some(directory.path()), real.parent()].iter().flatten())?;
        let mut peer = env.peer_without_device(tell_domain, [("LD_LIBRARY_PATH", path.into())])?;
        assert_eq!(peer.recv()?, [u8::from(keeps_lock)], "{release}");
        peer.finish()?;
    }
    Ok(())
}

peer!(tell_domain);
/// Says whether a worker on a thread domain creates its queue pairs outside that, where they have locks.
fn tell_domain(_: &Env, link: &mut Link) -> Result {
    let nic = verbs_sim::Device::new(verbs_sim::Model::Efa)?;
    let context = Context::open(nic.name())?;
    let plain = context.alloc_pd()?;
    let pd = ParentDomain::builder(&plain).thread_domain(context.alloc_td()?).build()?;
    let cq = context.create_cq(CqOptions::new(64).parent_domain(&pd))?;
    let Pair { mut worker, a, b, .. } = Pair::within(Worker::new(&pd, cq)?, Srd::new().into())?;
    ping(&mut worker, a, b)?;
    // SAFETY: the queue pair is alive.
    let used = unsafe { (*worker.qp_as_raw(a)?.cast::<rdma_verbs::sys::ibv_qp>()).pd };
    link.send([u8::from(used.cast() == plain.as_raw())])
}
