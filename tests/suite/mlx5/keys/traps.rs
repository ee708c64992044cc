//! What libmlx5 and the device do to a caller who trusts them. `refusals` and `traffic` have the same
//! cases through a `KeyMaker`, unless they are here.

use super::super::{completions, raw_pair};
use super::by_hand::{Interleaved, REMOTE_INVALIDATE, RawKey, RawQp, UPDATE_TAG, Wr};
use super::{GIB, gpu, joined, pair_and_maker, regions};
use crate::fixture::*;
use crate::harness::{Env, Link, Result, peer, test};
use rdma_verbs::mlx5::{KeyMaker, Mlx5QpSpec, QpFlags, Strided};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge};
use rdma_verbs::sys::{IBV_WC_DRIVER1, IBV_WC_LOCAL_INV, IBV_WC_RDMA_WRITE, ibv_qp_cap};
use std::os::unix::process::ExitStatusExt;
use verbs_sim::Trace;

fn sge(region: &Region) -> Sge {
    region.slice(..).and_then(|all| all.sge()).unwrap()
}

/// The last WQE that the device has fetched since the trace was started.
fn last_wqe(env: &Env) -> Vec<u8> {
    let wqe = |seen| if let Trace::Wqe { bytes, .. } = seen { Some(bytes) } else { None };
    env.sim().take_trace().into_iter().rev().find_map(wqe).expect("a WQE")
}

test!(our_wqes_are_those_of_libmlx5, Mlx5, Sim);
fn our_wqes_are_those_of_libmlx5(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (qp, maker, [x, y]) =
        (RawQp::new(env, &pd)?, KeyMaker::new(&pd)?, regions(&pd, [900, 70])?);
    let lane =
        |region, count, skip| Interleaved(sge(region).address(), count, skip, sge(region).lkey());
    env.sim().start_trace();
    for is_list in [true, false] {
        let ours = match is_list {
            true => maker.list([&x, &y, &x], READ_WRITE)?,
            false => maker.interleave(
                [Strided::new(&x, 260).skip(9), Strided::new(&y, 7)],
                3,
                READ_WRITE,
            )?,
        };
        let (number, written) = (sge(&ours).lkey(), last_wqe(env));
        drop(ours);
        let mut key = RawKey::new(&pd, UPDATE_TAG, 4);
        key.set_tag(number as u8);
        match is_list {
            true => qp.run([Wr::List(&key, &[sge(&x), sge(&y), sge(&x)])]),
            false => qp.run([Wr::Interleave(&key, 3, &[lane(&x, 260, 9), lane(&y, 7, 0)])]),
        };
        // The QP's number differs, and libmlx5 fences the WQE after a UMR, for which we have waited.
        let mut expected = last_wqe(env);
        expected[4..7].copy_from_slice(&written[4..7]);
        expected[1..3].copy_from_slice(&written[1..3]);
        expected[11] &= !0x20;
        assert_eq!(written, expected);
    }
    Ok(())
}

test!(a_raw_key_is_free_until_its_umr_and_usable_in_the_same_batch, Mlx5, Sim);
fn a_raw_key_is_free_until_its_umr_and_usable_in_the_same_batch(env: &Env) -> Result {
    let mut pair = Pair::new(env)?;
    let [x, y, far] = regions(&pair.pd, [10, 20, 30])?;
    let (qp, key) = (RawQp::new(env, &pair.pd)?, RawKey::new(&pair.pd, 0, 2));
    assert_eq!((key.slots, key.number() & 0xff), (4, 0));
    assert_eq!(pair.peek(key.range(0, 1))?, None);

    let write = Wr::Write(Sge::new(0, 30, key.number()), far.remote());
    let opcodes = qp.run([Wr::List(&key, &[sge(&x), sge(&y)]), write, Wr::Invalidate(&key)]);
    assert_eq!(opcodes, [IBV_WC_DRIVER1, IBV_WC_RDMA_WRITE, IBV_WC_LOCAL_INV]);
    assert_eq!(far.to_vec(..)?, joined([&x, &y])?);
    assert_eq!(pair.peek(key.range(0, 1))?, None);
    Ok(())
}

// The simulated firmware answers that flag with the status for a bad parameter.
test!(libmlx5_turns_the_firmwares_status_into_an_errno, Mlx5, Sim);
fn libmlx5_turns_the_firmwares_status_into_an_errno(env: &Env) -> Result {
    let refusal = RawKey::try_new(&env.open()?.alloc_pd()?, REMOTE_INVALIDATE, 4).err();
    assert_eq!(refusal.and_then(|error| error.raw_os_error()), Some(libc::EINVAL));
    Ok(())
}

test!(a_raw_table_must_be_inline_and_fit_the_wqe_and_the_key, Mlx5, Sim);
fn a_raw_table_must_be_inline_and_fit_the_wqe_and_the_key(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let ([region], key) = (regions(&pd, [8])?, RawKey::new(&pd, 0, 64));
    let list = [sge(&region); 64];
    let cap = |max_send_sge, max_inline_data| ibv_qp_cap {
        max_send_wr: 1,
        max_send_sge,
        max_inline_data,
        ..Default::default()
    };
    for (cap, most) in [(cap(1, 0), 4), (cap(30, 0), 32), (cap(1, 828), 52)] {
        let qp = RawQp::with(env, &pd, cap)?;
        assert_eq!(qp.post(&[Wr::NotInline(&key, &list[..1])]), libc::EOPNOTSUPP);
        assert_eq!(qp.post(&[Wr::List(&key, &list[..=most])]), libc::ENOMEM);
        qp.run([Wr::List(&key, &list[..most])]);
    }
    assert!(RawQp::with(env, &pd, cap(1, 829)).is_err());

    // libmlx5 forgets that the header of an interleaved table takes one of the key's slots.
    let (qp, short) = (RawQp::with(env, &pd, cap(30, 0))?, RawKey::new(&pd, 0, 4));
    let parts = [(); 4].map(|()| Interleaved(list[0].address(), 8, 0, list[0].lkey()));
    assert_eq!(qp.post(&[Wr::Interleave(&short, 1, &parts)]), 0);
    assert!(!qp.completion().status().is_success());
    Ok(())
}

test!(an_old_libmlx5_gets_the_length_of_a_long_list_wrong, Mlx5, Sim, !Memcheck);
fn an_old_libmlx5_gets_the_length_of_a_long_list_wrong(env: &Env) -> Result {
    let mut pair = Pair::new(env)?;
    let ((_file, memory), key) = (gpu(&pair.pd, GIB)?, RawKey::new(&pair.pd, 0, 8));
    let qp = RawQp::with(
        env,
        &pair.pd,
        ibv_qp_cap { max_send_wr: 1, max_send_sge: 8, ..Default::default() },
    )?;
    env.sim().start_trace();
    let lens = [1, 2, 3, 4, 5].map(|gib| {
        qp.run([Wr::List(&key, &vec![sge(&memory); gib])]);
        i64::from_be_bytes(last_wqe(env)[88..96].try_into().unwrap()) / GIB as i64
    });
    // Stable branches of the releases between these may have the fix.
    let is_old = match rdma_verbs::Library::system()?.release() {
        Some(..=44) => true,
        Some(61..) => false,
        _ => lens[1] != 2,
    };
    assert_eq!(lens, if is_old { [1, -2, -1, 0, 1] } else { [1, 2, 3, 4, 5] });
    assert_eq!(pair.peek(key.range(GIB, 8))?.is_none(), is_old);
    Ok(())
}

test!(a_raw_stride_and_count_are_cut_to_16_bits, Mlx5, Sim);
fn a_raw_stride_and_count_are_cut_to_16_bits(env: &Env) -> Result {
    let mut pair = Pair::new(env)?;
    let (qp, key) = (RawQp::new(env, &pair.pd)?, RawKey::new(&pair.pd, 0, 4));
    let [region] = regions(&pair.pd, [70_000])?;
    let lane = |count, skip| Interleaved(sge(&region).address(), count, skip, sge(&region).lkey());
    qp.run([Wr::Interleave(&key, 2, &[lane(8, 65_536)])]);
    assert_eq!(pair.peek(key.range(0, 16))?, Some(pattern(0, 16)));
    qp.run([Wr::Interleave(&key, 1, &[lane(65_544, 0), lane(8, 0)])]);
    assert_eq!(pair.peek(key.range(0, 16))?, Some(pattern(0, 8).repeat(2)));
    Ok(())
}

test!(a_raw_umr_on_a_full_queue_ruins_the_request_before_it, Mlx5, Sim);
fn a_raw_umr_on_a_full_queue_ruins_the_request_before_it(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let ([from, to], key) = (regions(&pd, [8, 8])?, RawKey::new(&pd, 0, 4));
    let qp = RawQp::with(
        env,
        &pd,
        ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..Default::default() },
    )?;
    env.sim().pause();
    assert_eq!(qp.post(&[Wr::Write(sge(&from), to.remote())]), 0);
    assert_eq!(qp.post(&[Wr::List(&key, &[sge(&from)])]), libc::ENOMEM);
    env.sim().resume();
    assert!(!qp.completion().status().is_success());
    assert_eq!(to.to_vec(..)?, pattern(1, 8));
    Ok(())
}

test!(a_raw_keys_rights_override_those_of_its_region, Mlx5, Sim);
fn a_raw_keys_rights_override_those_of_its_region(env: &Env) -> Result {
    let mut pair = Pair::new(env)?;
    let (private, key) = (pair.pd.alloc_region(8, Access::empty())?, RawKey::new(&pair.pd, 0, 4));
    RawQp::new(env, &pair.pd)?.run([Wr::List(&key, &[sge(&private)])]);
    pair.poke(key.range(0, 8), b"intruder")?;
    assert_eq!(private.to_vec(..)?, b"intruder");
    // Nor does the key hold the region.
    private.close()?;
    assert_eq!(pair.peek(key.range(0, 8))?, None);
    Ok(())
}

test!(an_old_remote_key_comes_back_to_life_unless_the_tag_changes, Mlx5, Sim);
fn an_old_remote_key_comes_back_to_life_unless_the_tag_changes(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let (pd, [x, y]) = (pair.pd.clone(), regions(&pair.pd, [8, 8])?);
    let (qp, key) = (RawQp::new(env, &pd)?, RawKey::new(&pd, 0, 4));
    let old = key.range(0, 8);
    qp.run([Wr::List(&key, &[sge(&x)]), Wr::Invalidate(&key), Wr::List(&key, &[sge(&y)])]);
    assert_eq!(pair.peek(old)?, Some(pattern(1, 8)));
    drop(key);
    let mut key = RawKey::new(&pd, UPDATE_TAG, 4);
    qp.run([Wr::List(&key, &[sge(&x)])]);
    assert_eq!(pair.peek(old)?, Some(pattern(0, 8)));
    key.set_tag(7);
    qp.run([Wr::List(&key, &[sge(&y)])]);
    assert_eq!((pair.peek(old)?, pair.peek(key.range(0, 8))?), (None, Some(pattern(1, 8))));

    let old = maker.list([&x], READ_WRITE)?.remote();
    let new = maker.list([&y], READ_WRITE)?;
    assert_eq!(old.key().raw() >> 8, new.remote().key().raw() >> 8);
    assert_eq!((pair.peek(old)?, pair.peek(new.remote())?), (None, Some(pattern(1, 8))));

    // A kernel that cannot change tags still gives a key.
    env.sim().fail_command(1, libc::EOPNOTSUPP);
    let untagged = maker.list([&x], READ_WRITE)?;
    assert_eq!(
        (sge(&untagged).lkey() & 0xff, pair.peek(untagged.remote())?),
        (0, Some(pattern(0, 8)))
    );
    Ok(())
}

test!(a_small_raw_receive_into_a_key_crashes_unless_the_device_places_it, Mlx5, Sim, !Memcheck);
fn a_small_raw_receive_into_a_key_crashes_unless_the_device_places_it(env: &Env) -> Result {
    receive_into_a_key(env, QpFlags::DISABLE_SCATTER_TO_CQE)?;
    assert_eq!(env.peer(receives_by_the_cpu)?.wait()?.signal(), Some(libc::SIGSEGV));
    Ok(())
}

peer!(receives_by_the_cpu);
fn receives_by_the_cpu(env: &Env, _: &mut Link) -> Result {
    // SAFETY: it only keeps the crash from leaving a core dump.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
    receive_into_a_key(env, QpFlags::empty())
}

fn receive_into_a_key(env: &Env, flags: QpFlags) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let ([x, y, message], cq) = (regions(&pd, [3, 5, 8])?, pd.context().create_cq(8)?);
    let key = KeyMaker::new(&pd)?.list([&x, &y], Access::LOCAL_WRITE)?;
    let (a, b) = raw_pair(env, &pd, &cq, Mlx5QpSpec::rc().flags(flags))?;
    // SAFETY: the regions outlive the queue pairs. Without the flag, the crash is what is being tested.
    unsafe {
        b.post_recv(&mut [RecvWr::new(0, &[sge(&key)])])?;
        a.post_send(&mut [SendWr::send(1, &[sge(&message)]).flags(SendFlags::SIGNALED)])?;
    }
    completions::<2>(&cq)?;
    assert_eq!(joined([&x, &y])?, pattern(2, 8));
    Ok(())
}
