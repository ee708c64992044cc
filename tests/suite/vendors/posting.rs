//! What reaches the rings. No NIC reads them, so the requests' memory is never used.

use super::standin::{self, Ring, test_on};
use super::{connected, new_worker, raw_qp};
use crate::fixture::{READ_WRITE, refused};
use crate::harness::Result;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge};
use rdma_verbs::{Bufs, Library, Qp, RegionSlice, SendOps};

test_on!(every_library_posts_what_a_worker_is_given, standin::ALL);
fn every_library_posts_what_a_worker_is_given(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    let far = worker.pd().alloc_region(4096, READ_WRITE)?.remote();
    let parts = [region.slice(0..100)?, region.slice(1000..1100)?, region.slice(2000..2100)?];
    worker.post(qp, Op::write(parts[0], far), 0)?;
    worker.post(qp, Op::send(parts[1]), 1)?;
    worker.post(qp, Op::write(parts[2], far).with_imm(7), 2)?;
    let has_inline = context.name() != "mana";
    match worker.post(qp, Op::send_inline(b"done"), 3) {
        posted if has_inline => posted?,
        posted => drop(refused(posted, ErrorKind::InlineTooLong, &["max_inline of 0"])),
    }
    worker.recv(qp, worker.pd().alloc_buf(64)?, 4)?;
    assert!(worker.poll()?.is_none() && worker.qp_error(qp).is_none());

    // SAFETY: the queue pair is alive.
    let ring = unsafe { Ring::of_sends(number) };
    let places = parts.map(|part| ring.find_address(part.remote().address()));
    assert!(places.iter().all(|found| found.len() == 1) && places.is_sorted(), "{places:?}");
    assert_eq!(ring.find(b"done").len(), usize::from(has_inline));

    empty_requests_post_no_memory(context)
}

/// Some libraries read the first SGE of an empty list, where a worker has an earlier request's.
fn empty_requests_post_no_memory(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    let far = worker.pd().alloc_region(4096, READ_WRITE)?.remote();
    worker.post(qp, Op::write([region.slice(..100)?], far), 0)?;
    worker.flush();
    let nothing: [RegionSlice<'_>; 0] = [];
    worker.post(qp, Op::write(nothing, far), 1)?;
    worker.post(qp, Op::read(nothing, far), 2)?;
    worker.post(qp, Op::send_inline(b""), 3)?;
    worker.flush();
    assert!(worker.qp_error(qp).is_none());
    // SAFETY: the queue pair is alive.
    let ring = unsafe { Ring::of_sends(number) };
    assert_eq!(ring.find_address(region.remote().address()).len(), 1);

    // In the raw tier an empty slice points nowhere.
    let raw = raw_qp(worker.pd(), |builder| builder)?;
    let (address, key) = (far.address(), far.key());
    let mut requests = [SendWr::write(0, &[], address, key), SendWr::read(1, &[], address, key)];
    // SAFETY: the requests have no memory.
    unsafe {
        raw.post_send(&mut requests)?;
        Ok(raw.post_recv(&mut [RecvWr::new(2, &[])])?)
    }
}

test_on!(an_empty_receive_is_not_given_an_earlier_buffer, [standin::IRDMA]);
fn an_empty_receive_is_not_given_an_earlier_buffer(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new().recv_sge(2))?;
    let (first, second) = (worker.pd().alloc_buf(64)?, worker.pd().alloc_buf(64)?);
    let (address, empty) = (first.sge().address(), worker.pd().alloc_buf(0)?);
    worker.recv(qp, Bufs::from_iter([first, second]), 0)?;
    worker.recv(qp, Bufs::from_iter([empty]), 1)?;
    // SAFETY: the queue pair is alive.
    assert_eq!(unsafe { Ring::of_receives(number) }.find_address(address).len(), 1);
    Ok(())
}

test_on!(
    a_worker_and_a_batch_write_the_ring_as_ibv_post_send_does,
    [standin::BNXT_RE, standin::HNS, standin::IONIC],
    RdmaCore65
);
fn a_worker_and_a_batch_write_the_ring_as_ibv_post_send_does(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    let (far, word) = (region.remote(), region.slice(8..16)?);
    let parts = [region.slice(100..1100)?, region.slice(2000..2500)?];
    worker.post(qp, Op::write(parts[0], far), 0)?;
    worker.post(qp, Op::write(parts, far).with_imm(0x0102_0304), 1)?;
    worker.post(qp, Op::send_inline(b"first"), 2)?;
    worker.post(qp, Op::read(parts[1], far), 3)?;
    worker.post(qp, Op::compare_swap(word, far, 5, 6), 4)?;
    worker.post(qp, Op::fetch_add(word, far, 7).fenced(), 5)?;
    worker.post(qp, Op::send_inline(b"second").with_imm(8), 6)?;
    worker.flush();

    let (sges, word) = ([parts[0].sge()?, parts[1].sge()?], word.sge()?);
    let (texts, (address, key)) =
        ([Sge::inline(b"first"), Sge::inline(b"second")], (far.address(), far.key()));
    let with = |flags| SendFlags::SIGNALED | flags;
    let mut requests = [
        SendWr::write(0, &sges[..1], address, key),
        SendWr::write(1, &sges, address, key).with_imm(0x0102_0304),
        SendWr::send(2, &texts[..1]).flags(with(SendFlags::INLINE)),
        SendWr::read(3, &sges[1..], address, key),
        SendWr::compare_swap(4, &word, address, key, 5, 6),
        SendWr::fetch_add(5, &word, address, key, 7).flags(with(SendFlags::FENCE)),
        SendWr::send(6, &texts[1..]).with_imm(8).flags(with(SendFlags::INLINE)),
    ];
    let classic = raw_qp(worker.pd(), |builder| builder.classic())?;
    let batched = raw_qp(worker.pd(), |builder| builder)?;
    // SAFETY: the queues are alive and have room, and no device uses the memory.
    unsafe {
        classic.post_send(&mut requests)?;
        let mut discarded = batched.batch()?;
        discarded.push(requests[3]);
        drop(discarded);
        for part in requests.chunks(4) {
            let mut batch = batched.batch()?;
            part.iter().for_each(|&request| batch.push(request));
            batch.complete()?;
        }
        let expected = Ring::of_sends(classic.qp_num());
        assert_eq!(expected.find(b"second").len(), 1);
        assert_eq!(Ring::of_sends(number), expected);
        assert_eq!(Ring::of_sends(batched.qp_num()), expected);
    }
    Ok(())
}

test_on!(a_batch_of_datagrams_is_addressed, [standin::BNXT_RE], RdmaCore65);
fn a_batch_of_datagrams_is_addressed(context: &Context) -> Result {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(64)?);
    let new = || Qp::builder(&pd, Ud::new(), &cq).build();
    let (classic, batched) = (new()?, new()?);
    let ah = pd.create_ah(&classic.path_to(&batched.endpoint()?)?)?;
    let mut requests = [0x1234, 0x5678].map(|qp_num| SendWr::send(0, &[]).to(&ah, qp_num, 0x9abc));
    [&classic, &batched].into_iter().try_for_each(Qp::start)?;
    // SAFETY: the queues are alive and have room, and the requests have no memory.
    unsafe {
        classic.post_send(&mut requests)?;
        let mut batch = batched.batch()?;
        requests.iter().for_each(|&request| batch.push(request));
        batch.complete()?;
        let expected = Ring::of_sends(classic.qp_num());
        assert_eq!(expected.find(&0x5678u32.to_le_bytes()).len(), 1);
        assert_eq!(Ring::of_sends(batched.qp_num()), expected);
    }
    Ok(())
}

test_on!(broadcom_is_given_nothing_that_its_library_gets_wrong, [standin::BNXT_RE]);
fn broadcom_is_given_nothing_that_its_library_gets_wrong(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    worker.post(qp, Op::send(region.slice(..0xabc)?), 0)?;
    worker.post(qp, Op::send_inline(b""), 1)?;
    worker.flush();
    // SAFETY: the queue pair is alive.
    let lengths = unsafe { Ring::of_sends(number) }.find(&0xabcu32.to_le_bytes());
    assert!(!lengths.is_empty() && lengths.iter().all(|&at| at < 128), "{lengths:?}");

    let added = worker.post(qp, Op::fetch_add(region.slice(..8)?, region.remote(), 1), 2);
    if Library::system()?.release() >= Some(47) {
        added?;
    } else if !worker.qp_caps(qp)?.ops.contains(SendOps::FETCH_ADD) {
        refused(added, ErrorKind::Unsupported, &["FETCH_ADD", "wrong amount"]);
    }

    let srq = worker.pd().create_srq(&SrqOptions::new(8))?;
    let on_srq = raw_qp(worker.pd(), |builder| builder.srq(&srq))?;
    // SAFETY: the receive has no memory.
    let posted = unsafe { on_srq.post_recv(&mut [RecvWr::new(0, &[])]) };
    refused(posted, ErrorKind::InvalidInput, &["SRQ"]);
    Ok(())
}

test_on!(chelsio_loses_neither_inline_data_nor_a_fence, [standin::CXGB4]);
fn chelsio_loses_neither_inline_data_nor_a_fence(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    let longest = vec![b'x'; worker.qp_caps(qp)?.max_inline as usize];
    // libcxgb4 would make one WQE of these two.
    worker.post(qp, Op::write_inline(&longest, region.remote()), 0)?;
    worker.post(qp, Op::send(region.slice(..16)?), 1)?;
    worker.flush();
    assert!(worker.qp_error(qp).is_none());
    // SAFETY: the queue pair is alive.
    assert_eq!(unsafe { Ring::of_sends(number) }.find(&longest).len(), 1);

    worker.post(qp, Op::send(&region).fenced(), 2)?;
    let fenced = worker.post(qp, Op::write(&region, region.remote()).fenced(), 3);
    refused(fenced, ErrorKind::Unsupported, &["no fence for writes", "libcxgb4"]);
    Ok(())
}

test_on!(
    an_iwarp_nic_reads_only_into_memory_with_remote_write,
    [standin::CXGB4.iwarp(), standin::IRDMA.iwarp()]
);
fn an_iwarp_nic_reads_only_into_memory_with_remote_write(context: &Context) -> Result {
    let mut worker = new_worker(context, 256)?;
    let (qp, pd) = (worker.create_qp(Rc::new())?, worker.pd().clone());
    let (local, open) = (pd.alloc_region(64, Access::empty())?, pd.alloc_region(64, READ_WRITE)?);
    let far = open.remote();
    for posted in [
        worker.post(qp, Op::read(pd.alloc_buf(64)?, far), 0),
        worker.post(qp, Op::read(&local, far), 0),
    ] {
        refused(posted, ErrorKind::PermissionDenied, &["iWARP", "REMOTE_WRITE", "Region"]);
    }
    // The stand-in has no connection manager. `requests/sink_tests.rs` goes on from here.
    refused(worker.post(qp, Op::read(&open, far), 0), ErrorKind::InvalidState, &["not connected"]);
    Ok(())
}

test_on!(a_ring_of_256_receives_is_announced, [standin::MANA], RdmaCore65);
fn a_ring_of_256_receives_is_announced(context: &Context) -> Result {
    const WQE_BYTES: u32 = 32;
    let mut worker = new_worker(context, 1024)?;
    let (qp, _) = connected(&mut worker, Rc::new().recv_depth(256))?;
    let _ring = worker.create_ring(qp, rdma_verbs::RingOptions::new(64))?;
    // SAFETY: that is the function's type, and the context keeps its doorbells mapped.
    let announced =
        unsafe { standin::function::<extern "C" fn() -> u32>(c"standin_announced_receives")() };
    assert_eq!(announced, 256 * WQE_BYTES);
    Ok(())
}
