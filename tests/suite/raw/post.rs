//! Each operation, through a list and through a batch.

use super::{Rig, Way, take};
use crate::capability::Capability::{Efa, RdmaCore65, Roce, Rxe};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge, WcFlags, WcOpcode};
use rdma_verbs::{Qp, SendOps};

test!(a_list_of_sends_arrives_with_its_ids_and_immediates, Reliable, ExtendedQp);
fn a_list_of_sends_arrives_with_its_ids_and_immediates(env: &Env) -> Result {
    for way in Way::BOTH {
        let rig = Rig::new(env, reliable(env))?;
        let places = [[rig.to(0, 100)], [rig.to(100, 100)]];
        // SAFETY: the rig's region outlives its queue pairs.
        unsafe { rig.b.post_recv(&mut [RecvWr::new(0, &places[0]), RecvWr::new(1, &places[1])]) }?;
        let piece = [rig.from(0, 70)];
        rig.post(
            way,
            &mut [SendWr::send(2, &piece), SendWr::send(u64::MAX, &piece).with_imm(0x0102_0304)],
        )?;

        let [first, second, sent, last] = rig.successes(way)?;
        let mut immediates = [first.imm, second.imm];
        immediates.sort();
        assert_eq!(immediates, [None, Some(0x0102_0304)]);
        assert_eq!(
            (first.opcode, first.len, first.qp_num),
            (Some(WcOpcode::RECV), Some(70), rig.b.qp_num())
        );
        assert_eq!(
            (sent.opcode, sent.qp_num, last.id),
            (Some(WcOpcode::SEND), rig.a.qp_num(), u64::MAX)
        );
        assert_eq!(
            [rig.target.to_vec(..70)?, rig.target.to_vec(100..170)?],
            [pattern(0, 70), pattern(0, 70)]
        );
    }
    Ok(())
}

test!(writes_and_reads_reach_their_addresses, Rdma, ExtendedQp);
fn writes_and_reads_reach_their_addresses(env: &Env) -> Result {
    for way in Way::BOTH {
        let rig = Rig::new(env, reliable(env))?;
        let (base, key) = (rig.target.remote().address(), rig.target.remote().key());
        let (head, tail, back) = ([rig.from(0, 10)], [rig.from(10, 90)], [rig.to(1000, 100)]);
        rig.receive_one()?;
        let writes = &mut [
            SendWr::write(1, &head, base + 200, key),
            SendWr::write(2, &tail, base + 210, key).with_imm(9),
        ];
        if env.has(Efa) && way == Way::Classic {
            refused(rig.post(way, writes), ErrorKind::Unsupported, &["only sends", "batch"]);
            continue;
        }
        rig.post(way, writes)?;
        let [told, written, _] = rig.successes(way)?;
        assert_eq!(
            (told.opcode, told.imm, told.len),
            (Some(WcOpcode::RECV_RDMA_WITH_IMM), Some(9), Some(90))
        );
        assert!(env.has(Efa) || written.opcode == Some(WcOpcode::RDMA_WRITE));

        rig.post(way, &mut [SendWr::read(3, &back, base + 200, key)])?;
        let [read] = rig.successes(way)?;
        assert!(env.has(Efa) || (read.opcode, read.len) == (Some(WcOpcode::RDMA_READ), Some(100)));
        assert_eq!(rig.target.to_vec(1000..1100)?, pattern(0, 100));
    }
    Ok(())
}

test!(atomics_take_their_operands_in_order, Rc, Atomics, ExtendedQp);
fn atomics_take_their_operands_in_order(env: &Env) -> Result {
    for way in Way::BOTH {
        let rig = Rig::new(env, Rc::new())?;
        let (word, key) = (rig.target.remote().address(), rig.target.remote().key());
        let old = [rig.to(8, 8), rig.to(16, 8)];
        rig.target.store_u64(0, 5)?;
        let swap = SendWr::compare_swap(0, &old[0], word, key, 5, 70);
        rig.post(way, &mut [swap, SendWr::fetch_add(1, &old[1], word, key, 3).with_imm(1)])?;
        let opcodes = rig.successes(way)?.map(|entry| entry.opcode);
        assert_eq!(opcodes, [Some(WcOpcode::COMP_SWAP), Some(WcOpcode::FETCH_ADD)]);
        assert_eq!([0, 8, 16].map(|at| rig.target.load_u64(at).unwrap()), [73, 5, 70]);
    }
    Ok(())
}

test!(inline_data_needs_no_key_and_is_free_at_once, Reliable, ExtendedQp);
fn inline_data_needs_no_key_and_is_free_at_once(env: &Env) -> Result {
    let rig = Rig::new(env, reliable(env))?;
    for (way, cut) in [(Way::Classic, 0), (Way::Classic, 7), (Way::Extended, 0), (Way::Extended, 7)]
    {
        let mut bytes = pattern(cut as u64 + 1, 30);
        let pieces = [Sge::inline(&bytes[..cut]), Sge::inline(&bytes[cut..])];
        let pieces = &pieces[usize::from(cut == 0)..];
        rig.receive_one()?;
        rig.post(
            way,
            &mut [SendWr::send(1, pieces).flags(SendFlags::INLINE | SendFlags::SIGNALED)],
        )?;
        bytes.fill(0);
        assert_eq!(rig.successes::<2>(way)?[0].len, Some(30));
        assert_eq!(rig.target.to_vec(..30)?, pattern(cut as u64 + 1, 30));
    }
    Ok(())
}

test!(
    pieces_are_gathered_and_scattered_or_refused_where_the_library_would_garble_them,
    Reliable,
    ExtendedQp
);
fn pieces_are_gathered_and_scattered_or_refused_where_the_library_would_garble_them(
    env: &Env,
) -> Result {
    for (way, cut) in [(Way::Classic, 10), (Way::Extended, 10), (Way::Extended, 50)] {
        let rig = Rig::new(env, reliable(env).recv_sge(2))?;
        rig.receive(0, &[rig.to(0, 30), rig.to(500, 100)])?;
        let result =
            rig.post(way, &mut [SendWr::send(1, &[rig.from(0, cut), rig.from(cut, 100 - cut)])]);
        if env.has(Rxe) && !env.has(RdmaCore65) && (way, cut) == (Way::Extended, 10) {
            refused(result, ErrorKind::Unsupported, &["rdma-core 64", "post_send"]);
            rig.post(way, &mut [SendWr::send(1, &[rig.from(0, 100)])])?;
        } else {
            result?;
        }
        assert_eq!(rig.successes::<2>(way)?[0].len, Some(100));
        assert_eq!(
            [rig.target.to_vec(..30)?, rig.target.to_vec(500..570)?].concat(),
            pattern(0, 100)
        );
    }
    Ok(())
}

test!(a_datagram_comes_after_forty_bytes_and_names_its_sender, Ud, ExtendedQp);
fn a_datagram_comes_after_forty_bytes_and_names_its_sender(env: &Env) -> Result {
    for way in Way::BOTH {
        let rig = Rig::new(env, Ud::new())?;
        rig.post(way, &mut [SendWr::send(1, &[rig.receive_one()?])])?;
        let [received, _] = rig.successes(way)?;
        assert_eq!((received.len, received.src_qp), (Some(100), Some(rig.a.qp_num())));
        assert_eq!(received.flags.unwrap().contains(WcFlags::GRH), env.has(Roce));
        assert_eq!(rig.target.to_vec(40..100)?, pattern(0, 60));
        let ah = rig.ah.unwrap();
        assert!(ah.context() == rig.pd.context() && !ah.as_raw().is_null());
        ah.close()?;
    }
    Ok(())
}

test!(only_signalled_requests_complete_unless_all_are, Rc, ExtendedQp);
fn only_signalled_requests_complete_unless_all_are(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    for (way, all) in [(Way::Classic, false), (Way::Extended, false), (Way::Extended, true)] {
        let cq = pd.context().create_cq(16)?;
        let builder = || Qp::builder(&pd, reliable(env), &cq);
        let (a, b) =
            (if all { builder().signal_all() } else { builder() }.build()?, builder().build()?);
        let rig = Rig::join(&pd, cq, a, b)?;
        let (piece, far) = ([rig.from(0, 8)], rig.target.remote());
        let write = |id| SendWr::write(id, &piece, far.address(), far.key());
        rig.post(
            way,
            &mut [
                write(0).flags(SendFlags::empty()),
                write(1).flags(SendFlags::FENCE | SendFlags::SIGNALED),
            ],
        )?;
        match all {
            true => assert_eq!(rig.successes(way)?.map(|entry| entry.id), [0, 1]),
            false => assert_eq!(rig.successes(way)?.map(|entry| entry.id), [1]),
        }
    }
    Ok(())
}

test!(a_dropped_or_empty_batch_posts_nothing, Rc, ExtendedQp);
fn a_dropped_or_empty_batch_posts_nothing(env: &Env) -> Result {
    let rig = Rig::new(env, Rc::new())?;
    let far = rig.target.remote();
    // SAFETY: the batch is ended before anything else is done with the queue pair.
    unsafe {
        let mut batch = rig.a.batch()?;
        assert_eq!(batch.as_raw(), rig.a.as_raw());
        batch.push(SendWr::write(7, &[rig.from(0, 8)], far.address() + 500, far.key()));
    }
    Way::BOTH.into_iter().try_for_each(|way| rig.post(way, &mut []))?;
    rig.ping()?;
    assert_eq!(rig.target.to_vec(500..508)?, [0; 8]);
    Ok(())
}

test!(a_classic_queue_pair_posts_lists_and_has_no_batch, Ud);
fn a_classic_queue_pair_posts_lists_and_has_no_batch(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(CqOptions::new(16).classic())?;
    let qp = || Qp::builder(&pd, on_port(env, Ud::new()), &cq).classic().build();
    let (a, b) = (qp()?, qp()?);
    let rig = Rig::join(&pd, cq, a, b)?;
    assert!(!rig.a.is_extended());
    refused(rig.post(Way::Extended, &mut []), ErrorKind::Unsupported, &["classic", "post_send"]);
    rig.ping()
}

test!(sends_and_receives_complete_on_their_own_queues, Ud, ExtendedQp);
fn sends_and_receives_complete_on_their_own_queues(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (sends, receives) = (pd.context().create_cq(16)?, pd.context().create_cq(16)?);
    let builder = || Qp::builder(&pd, on_port(env, Ud::new()), &sends).recv_cq(&receives);
    let (a, b) = (builder().send_ops(SendOps::SEND).build()?, builder().build()?);
    assert_eq!(a.caps().ops, SendOps::SEND);
    let rig = Rig::join(&pd, sends, a, b)?;
    rig.post(Way::Extended, &mut [SendWr::send(1, &[rig.receive_one()?])])?;
    assert_eq!(
        (take::<1>(&receives, Way::Extended)?[0].id, rig.take::<1>(Way::Extended)?[0].id),
        (0, 1)
    );
    Ok(())
}

test!(a_buffer_is_a_piece_too, Ud);
fn a_buffer_is_a_piece_too(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    let (message, place) = (rig.pd.buf_from(b"raw")?, rig.pd.alloc_buf(43)?);
    let by_numbers = Sge::new(place.sge().address(), 43, place.sge().lkey());
    rig.receive(0, &[by_numbers])?;
    rig.post(Way::Classic, &mut [SendWr::send(1, &[message.sge()])])?;
    rig.successes::<2>(Way::Classic)?;
    assert_eq!(place[40..], *b"raw");
    Ok(())
}
