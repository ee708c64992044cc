//! Receives into regions, and into nothing.

use crate::capability::Capability::{Rdma, Srq};
use crate::fixture::*;
use crate::harness::{Env, Result, allocations, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, QueueId, WcStatus};

/// What a region holds where no message has reached.
const UNTOUCHED: u8 = 0;

/// Two connected queue pairs of `spec`, and where the second receives.
fn pair(worker: &mut Worker, spec: QpSpec, on_srq: bool) -> Result<(QpId, QueueId)> {
    let srq = on_srq.then(|| worker.create_srq(&SrqOptions::new(4).sge(3))).transpose()?;
    let (a, b) = connect(worker, spec.clone(), srq.into_iter().fold(spec, QpSpec::srq))?;
    Ok((a, srq.map_or(b.into(), Into::into)))
}

test!(a_message_fills_buffers_and_regions_in_order_and_nothing_beyond, Reliable);
fn a_message_fills_buffers_and_regions_in_order_and_nothing_beyond(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let pd = worker.pd().clone();
    let mut queues = vec![pair(&mut worker, reliable(env).recv_sge(3), false)?];
    if env.has(Srq) {
        queues.push(pair(&mut worker, reliable(env), true)?);
    }
    let region = pd.alloc_region(400, Access::LOCAL_WRITE)?;
    // An mlx5 puts up to 32 or 64 bytes in the CQE.
    for (&(a, queue), len) in
        queues.iter().flat_map(|it| [0, 3, 8, 9, 20, 32, 33, 65, 316].map(|len| (it, len)))
    {
        let message = pattern(len as u64, len);
        region.write(0, &[UNTOUCHED; 400])?;
        let into = (pd.alloc_buf(8)?, region.slice(390..398)?, region.owned_slice(10..310)?);
        worker.recv_into(queue, into, 0)?;
        worker.recv_into(queue, region.slice(320..320 + 64)?, 2)?;
        worker.post(a, Op::send(pd.buf_from(&message)?), 1)?;
        let [received, _] = worker.successes()?;
        worker.post(a, Op::send(pd.buf_from(&message[..len.min(64)])?).with_imm(9), 3)?;
        let [alone, _] = worker.successes()?;
        assert_eq!((received.kind(), received.len()), (OpKind::Recv, len));
        assert_eq!((alone.kind(), alone.len(), alone.imm()), (OpKind::Recv, len.min(64), Some(9)));

        let part = |from: usize, to: usize| &message[from.min(len)..to.min(len)];
        assert_eq!(received.data(), part(0, 8));
        let mut expected = vec![UNTOUCHED; 400];
        for (at, bytes) in [(390, part(8, 16)), (10, part(16, 316)), (320, part(0, 64))] {
            expected[at..at + bytes.len()].copy_from_slice(bytes);
        }
        assert_same(&region.to_vec(..)?, &expected);
    }
    Ok(())
}

test!(a_buffer_behind_a_region_shows_only_what_reached_it, Rdma);
fn a_buffer_behind_a_region_shows_only_what_reached_it(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(2))?;
    let region = pd.alloc_region(10, Access::LOCAL_WRITE)?;
    for len in [4, 10, 11, 100] {
        worker.recv_into(b, (&region, pd.buf_from(&[0xee; 100])?), 0)?;
        worker.post(a, Op::send(pd.buf_from(&pattern(1, len))?), 1)?;
        let [received, _] = worker.successes()?;
        assert_eq!(received.data(), &pattern(1, len)[len.min(10)..]);
    }
    Ok(())
}

test!(a_receive_with_4_gib_of_room_takes_a_message, Rxe);
fn a_receive_with_4_gib_of_room_takes_a_message(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(32))?;
    // rxe adds the lengths up, so a smaller region that is named many times stands in for a large one.
    let region = pd.alloc_region(128 << 20, Access::LOCAL_WRITE)?;
    worker.recv_into(b, [region.slice(..)?; 32], 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(1, 100))?), 1)?;
    assert_eq!(worker.successes::<2>()?[0].len(), 100);
    assert_eq!(region.to_vec(..100)?, pattern(1, 100));
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(a_receive_into_long_ranges_keeps_their_order, Sim, Mlx5, DmaBuf);
#[cfg(feature = "mlx5")]
fn a_receive_into_long_ranges_keeps_their_order(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5QpSpec, QpFlags};
    let spec = Mlx5QpSpec::rc().flags(QpFlags::DISABLE_SCATTER_TO_CQE).recv_sge(3);
    let Pair { mut worker, pd, a, b } = Pair::of(env, spec)?;
    let file = tempfile::tempfile()?;
    file.set_len(4 << 30)?;
    let part = rdma_verbs::DmaBuf::new(std::os::fd::AsFd::as_fd(&file), 0, 4 << 30);
    let long = Region::from_dma_buf(&pd, part, Access::LOCAL_WRITE)?;
    worker.recv_into(b, (pd.alloc_buf(8)?, &long, pd.alloc_buf(8)?), 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(1, 100))?), 1)?;
    let [received, _] = worker.successes()?;
    let mut landed = [0; 92];
    std::os::unix::fs::FileExt::read_exact_at(&file, &mut landed, 0)?;
    assert_eq!([received.data(), &landed].concat(), pattern(1, 100));
    assert_eq!(received.into_bufs().map(|buf| buf.len()).collect::<Vec<_>>(), [8, 0]);
    Ok(())
}

test!(a_datagram_reaches_a_region_without_its_grh, Ud);
fn a_datagram_reaches_a_region_without_its_grh(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new())?;
    let region = pd.alloc_region(100, Access::LOCAL_WRITE)?;
    worker.recv_into(b, &region, 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(1, 100))?), 1)?;
    let [received, _] = worker.successes()?;
    assert_eq!((region.to_vec(..)?, received.len()), (pattern(1, 100), 100));
    assert_eq!(received.sender().map(|it| it.qp_num()), Some(worker.endpoint(a)?.qp_num()));

    worker.recv_empty(b, 0)?;
    worker.post(a, Op::send_inline(&[]).with_imm(5), 1)?;
    assert_eq!(worker.successes::<2>()?[0].imm(), Some(5));
    Ok(())
}

test!(an_empty_receive_takes_an_immediate_value_and_fails_for_any_byte, Reliable);
fn an_empty_receive_takes_an_immediate_value_and_fails_for_any_byte(env: &Env) -> Result {
    for on_srq in [false, true].into_iter().filter(|&on_srq| !on_srq || env.has(Srq)) {
        let mut worker = worker(env)?;
        let (a, queue) = pair(&mut worker, hasty(env), on_srq)?;
        worker.recv_empty(queue, 0)?;
        worker.post(a, Op::send_inline(&[]).with_imm(1), 1)?;
        let [done, _] = worker.successes()?;
        assert_eq!((done.kind(), done.len(), done.imm()), (OpKind::Recv, 0, Some(1)));
        if env.has(Rdma) {
            let region = worker.pd().alloc_region(100, READ_WRITE)?;
            worker.recv_empty(queue, 0)?;
            worker.post(a, Op::write(&region, region.remote()).with_imm(2), 1)?;
            let [done, _] = worker.successes()?;
            assert_eq!((done.kind(), done.len(), done.imm()), (OpKind::RecvWrite, 100, Some(2)));
        }
        worker.recv_empty(queue, 0)?;
        worker.post(a, Op::send_inline(b"x"), 1)?;
        assert!(!worker.reports::<2>()?[0].is_ok());
    }
    Ok(())
}

test!(a_message_that_a_nic_lets_through_stays_within_its_region, Sim, Mlx5, Rc);
fn a_message_that_a_nic_lets_through_stays_within_its_region(env: &Env) -> Result {
    let nic = env.another_sim(verbs_sim::Builder::unchecked_small_receives)?;
    let mut worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 64)?;
    let region = worker.pd().alloc_region(100, Access::LOCAL_WRITE)?;
    for (on_srq, room) in [(false, 0), (false, 8), (true, 0), (true, 8)] {
        let (a, queue) = pair(&mut worker, reliable(env).recv_sge(4), on_srq)?;
        worker.recv_into(queue, region.slice(..room)?, 0)?;
        worker.post(a, Op::send_inline(&[1; 32]), 1)?;
        assert_eq!(worker.reports::<2>()?[0].result().unwrap_err().status(), WcStatus::LOC_LEN_ERR);
        assert_eq!(region.to_vec(8..)?, [UNTOUCHED; 92]);
    }
    Ok(())
}

test!(a_refused_receive_gives_its_buffers_back_and_holds_no_region, Reliable);
fn a_refused_receive_gives_its_buffers_back_and_holds_no_region(env: &Env) -> Result {
    let Pair { mut worker, pd, b, .. } = Pair::of(env, reliable(env).recv_sge(2).recv_depth(1))?;
    let (good, block) = (pd.alloc_region(100, Access::LOCAL_WRITE)?, rdma_verbs::Block::pages(8)?);
    // SAFETY: the block goes with the region, and nothing else points into it.
    let read_only = unsafe { Region::from_raw(&pd, block.as_ptr(), 8, Access::empty(), block) }?;
    let foreign = pd.context().alloc_pd()?.alloc_region(8, Access::LOCAL_WRITE)?;
    let mut check = |slices: &[rdma_verbs::RegionSlice<'_>], kind| -> Result {
        let refusal = worker.recv_into(b, (pd.buf_from(b"12345678")?, slices), 0).unwrap_err();
        assert_eq!(refusal.kind(), kind, "{refusal}");
        assert_eq!(*refusal.into_buf().unwrap(), *b"12345678");
        Ok(())
    };
    check(&[read_only.slice(..)?], ErrorKind::PermissionDenied)?;
    check(&[foreign.slice(..)?], ErrorKind::WrongDomain)?;
    check(&[good.slice(..1)?; 65], ErrorKind::TooManySges)?;
    worker.recv_empty(b, 0)?;
    refused(worker.recv_into(b, &good, 1), ErrorKind::QueueFull, &[]);
    Ok(good.close()?)
}

test!(a_region_stays_until_its_receive_is_reported, Reliable);
fn a_region_stays_until_its_receive_is_reported(env: &Env) -> Result {
    for is_closed in [false, true] {
        let Pair { mut worker, pd, a, b } = Pair::new(env)?;
        let (region, released) = watched_region(&pd, 100, Access::empty())?;
        worker.recv_into(b, rdma_verbs::OwnedSlice::from(region), 0)?;
        assert!(worker.poll()?.is_none() && !released.get());
        match is_closed {
            true => worker.close_qp(b)?,
            false => worker.post(a, Op::send_inline(b"x"), 1)?,
        }
        assert!(!released.get());
        assert_eq!(worker.report_list(2 - usize::from(is_closed))?[0].is_ok(), !is_closed);
        assert!(released.get());
    }
    Ok(())
}

test!(receives_into_regions_allocate_only_at_first, Reliable, !Sim);
fn receives_into_regions_allocate_only_at_first(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (region, mut before) = (pd.alloc_region(8, Access::LOCAL_WRITE)?, 0);
    for round in 0..5 {
        if round == 1 {
            before = allocations();
        }
        worker.recv_into(b, &region, 0)?;
        worker.post(a, Op::send_inline(b"x"), 1)?;
        assert!(worker.report()?.is_ok() && worker.report()?.is_ok());
    }
    assert_eq!(allocations(), before);
    Ok(())
}

/// A region at addresses where nothing is mapped, so that a copy by the CPU would crash, and its file.
fn device_memory(pd: &Pd) -> Result<(std::fs::File, Region)> {
    let file = tempfile::tempfile()?;
    file.set_len(4096)?;
    let part = rdma_verbs::DmaBuf::new(std::os::fd::AsFd::as_fd(&file), 0, 4096).iova(0x7000 << 48);
    let region = Region::from_dma_buf(pd, part, Access::LOCAL_WRITE)?;
    Ok((file, region))
}

fn receive_small_messages(worker: &mut Worker, (a, queue): (QpId, QueueId)) -> Result {
    let (file, region) = device_memory(worker.pd())?;
    for len in [1, 32, 64, 100] {
        worker.recv_into(queue, region.slice(..len)?, 0)?;
        worker.post(a, Op::send(worker.pd().buf_from(&pattern(len as u64, len))?), 1)?;
        worker.successes::<2>()?;
        let mut landed = vec![0; len];
        std::os::unix::fs::FileExt::read_exact_at(&file, &mut landed, 0)?;
        assert_eq!(landed, pattern(len as u64, len));
    }
    Ok(())
}

test!(efa_receives_into_device_memory_unless_its_library_needs_a_marker, Efa, DmaBuf);
fn efa_receives_into_device_memory_unless_its_library_needs_a_marker(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(2))?;
    if env.has(Rdma) {
        return receive_small_messages(&mut worker, (a, b.into()));
    }
    let host = pd.alloc_region(64, Access::LOCAL_WRITE)?;
    refused(
        worker.recv_into(b, &device_memory(&pd)?.1, 0),
        ErrorKind::Unsupported,
        &["host memory"],
    );
    refused(
        worker.recv_into(b, (&host, pd.alloc_buf(8)?), 0),
        ErrorKind::Unsupported,
        &["buffers"],
    );
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(mlx5_receives_into_device_memory_only_where_the_cpu_copies_nothing, Mlx5, DmaBuf);
#[cfg(feature = "mlx5")]
fn mlx5_receives_into_device_memory_only_where_the_cpu_copies_nothing(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5QpSpec, QpFlags};
    let careful = on_port(env, Mlx5QpSpec::rc().flags(QpFlags::DISABLE_SCATTER_TO_CQE));
    let (mut worker, words) = (worker(env)?, &["DISABLE_SCATTER_TO_CQE"]);
    let (_file, region) = device_memory(worker.pd())?;
    for on_srq in [false, true] {
        let (_, queue) = pair(&mut worker, reliable(env), on_srq)?;
        refused(worker.recv_into(queue, &region, 0), ErrorKind::Unsupported, words);
        let (a, queue) = pair(&mut worker, careful.clone(), on_srq)?;
        receive_small_messages(&mut worker, (a, queue))?;
        if on_srq {
            refused(worker.qp_for_peer(queue, reliable(env)), ErrorKind::Unsupported, words);
        }
    }
    Ok(())
}
