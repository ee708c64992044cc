//! Writes with an immediate value that use up no receive.

use super::*;
use crate::harness::test;

fn marking_worker(env: &Env) -> rdma_verbs::Result<Worker> {
    efa_worker(env, EfaCqOptions::new(256).unsolicited_writes().source_gids())
}

test!(an_unsolicited_write_is_an_event_of_its_own_and_frees_no_buffer, Efa, Sim, RdmaCore65);
fn an_unsolicited_write_is_an_event_of_its_own_and_frees_no_buffer(env: &Env) -> Result {
    const WRITES: u32 = 100;
    let (mut near, mut far) = (marking_worker(env)?, marking_worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, Srd::new().unsolicited_writes().into())?;
    let target = far.pd().alloc_region(1000, Access::REMOTE_WRITE)?;
    // libefa gives each such completion the id 0, and the device the first receive's own.
    let pool = far.pd().alloc_pool(1, 8)?;
    far.recv(b, pool.get().unwrap(), 0)?;

    for imm in 0..WRITES {
        let (buf, to) = (near.pd().buf_from(&pattern(imm.into(), 10))?, imm as usize * 10);
        near.post(a, Op::write(buf, target.remote().slice(to..)?).with_imm(imm), 0)?;
    }
    near.success_list(WRITES as usize)?;
    let (mut seen, mut writer) = (Vec::new(), None);
    for _ in 0..WRITES {
        let Event::Unsolicited(write) = far.wait(PATIENCE)? else { panic!("a receive ended") };
        write.result()?;
        let imm = write.imm().unwrap();
        assert_eq!((write.qp(), write.len()), (b, 10));
        assert_eq!(target.to_vec(imm as usize * 10..)?[..10], pattern(imm.into(), 10));
        seen.push(imm);
        writer = write.sender();
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..WRITES));
    assert_eq!((pool.available(), far.recvs_outstanding(b)), (0, 1));

    let writer = far.reply_to(&writer.unwrap())?;
    near.recv(a, near.pd().alloc_buf(8)?, 0)?;
    far.post(b, Op::send_inline(b"got them").to(writer), 1)?;
    far.successes::<1>()?;
    assert_eq!(near.successes::<1>()?[0].data(), b"got them");
    near.post(a, Op::send_inline(b"a send"), 0)?;
    near.successes::<1>()?;
    assert_eq!(far.successes::<1>()?[0].data(), b"a send");
    Ok(())
}

test!(a_cq_that_would_not_mark_them_is_refused, Efa, Sim, RdmaCore65);
fn a_cq_that_would_not_mark_them_is_refused(env: &Env) -> Result {
    for mut worker in [worker(env)?, efa_worker(env, EfaCqOptions::new(8).source_gids())?] {
        let created = worker.create_qp(Srd::new().unsolicited_writes());
        refused(created, ErrorKind::InvalidInput, &["EfaCq", "unsolicited_writes"]);
    }
    Ok(())
}

test!(both_ends_must_ask_for_them, Efa, Sim, RdmaCore65);
fn both_ends_must_ask_for_them(env: &Env) -> Result {
    let mut worker = marking_worker(env)?;
    let (a, b) = connect(&mut worker, Srd::new().into(), Srd::new().unsolicited_writes().into())?;
    let region = worker.pd().alloc_region(8, Access::REMOTE_WRITE)?;
    for qp in [a, b] {
        worker.post(qp, Op::write(&region, region.remote()).with_imm(1), 0)?;
        assert_eq!(next_failure(&mut worker)?, WcStatus::REM_INV_REQ_ERR);
    }
    Ok(())
}

test!(those_that_arrived_before_a_close_are_still_reported, Efa, Sim, RdmaCore65);
fn those_that_arrived_before_a_close_are_still_reported(env: &Env) -> Result {
    let (mut near, mut far) = (marking_worker(env)?, marking_worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, Srd::new().unsolicited_writes().into())?;
    let target = far.pd().alloc_region(8, Access::REMOTE_WRITE)?;
    near.post(a, Op::write(near.pd().alloc_buf(8)?, target.remote()).with_imm(7), 0)?;
    near.successes::<1>()?;
    far.close_qp(b)?;
    far.create_qp(Srd::new().unsolicited_writes())?;
    let Event::Unsolicited(write) = far.wait(PATIENCE)? else { panic!("there was no request") };
    assert_eq!((write.qp(), write.imm()), (b, Some(7)));
    far.stays_quiet()
}

test!(a_raw_poll_leaves_out_the_writes_to_a_dropped_queue_pair, Efa, Sim, RdmaCore65);
fn a_raw_poll_leaves_out_the_writes_to_a_dropped_queue_pair(env: &Env) -> Result {
    let (mut writer, spec) = (marking_worker(env)?, Srd::new().unsolicited_writes());
    let (pd, from) = (writer.pd().clone(), writer.create_qp(spec.clone())?);
    let cq = EfaCq::new(pd.context(), on_path(env, EfaCqOptions::new(64).unsolicited_writes()))?;
    let inbox = pd.alloc_region(8, Access::REMOTE_WRITE)?;
    let mut qps = Vec::new();
    for imm in 0..2 {
        let qp = rdma_verbs::Qp::builder(&pd, spec.clone(), &cq).build()?;
        qp.start()?;
        let peer = writer.add_peer(from, &qp.endpoint()?)?;
        for _ in 0..8 {
            writer.post(from, Op::write(&inbox, inbox.remote()).with_imm(imm).to(peer), 0)?;
        }
        writer.success_list(8)?;
        qps.push(qp);
    }

    let (number, other_cq) = (qps.remove(0).qp_num(), pd.context().create_cq(8)?);
    let successor = rdma_verbs::Qp::builder(&pd, Srd::new(), &other_cq).build()?;
    assert_eq!(successor.qp_num(), number, "the device has not reused the number");
    let mut room = [rdma_verbs::raw::Wc::default(); 32];
    let found: Vec<_> = cq.poll(&mut room)?.iter().map(|wc| (wc.qp_num(), wc.imm())).collect();
    assert_eq!(found, [(qps[0].qp_num(), Some(1)); 8]);
    assert!(cq.poll(&mut room)?.is_empty());
    Ok(())
}
