//! Which requests of an ordered queue have a completion of their own.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::Pages;
use rdma_verbs::prelude::*;
use verbs_sim::{Device, Trace};

/// How many WQEs each completion has stood for since the trace was last taken.
fn gaps(nic: &Device) -> Vec<usize> {
    let is_signalled = |entry| match entry {
        Trace::Wqe { bytes, .. } => Some(bytes[11] & 0x08 != 0),
        _ => None,
    };
    let all: Vec<_> = nic.take_trace().into_iter().filter_map(is_signalled).collect();
    all.split_inclusive(|&is| is).map(<[_]>::len).collect()
}

test!(a_full_queue_has_several_signalled_requests, Sim, Mlx5);
fn a_full_queue_has_several_signalled_requests(env: &Env) -> Result {
    let cases: [(u32, &[usize]); 4] =
        [(32, &[32]), (100, &[32, 32, 32, 4]), (128, &[32; 4]), (512, &[128; 4])];
    for (depth, expected) in cases {
        let Pair { mut worker, pd, a, .. } = Pair::of(env, Rc::new().send_depth(depth))?;
        let region = pd.alloc_region(depth as usize, READ_WRITE)?;
        env.sim().start_trace();
        for tag in 0..depth.into() {
            match tag % 7 {
                0 => worker.post(a, Op::write_inline(b"x", region.remote()), tag)?,
                _ => worker.post(a, Op::write(&region, region.remote()), tag)?,
            }
        }
        worker.success_list(depth as usize)?;
        assert_eq!(gaps(env.sim()), expected);

        worker.post_pages(a, Pages::write_all(&region, region.remote(), 1), 0)?;
        worker.successes::<1>()?;
        assert_eq!(gaps(env.sim()), if depth == 32 { &[16, 16] } else { expected });
    }
    Ok(())
}

test!(a_signaled_write_does_not_wait_for_a_later_send, Rc, Rdma);
fn a_signaled_write_does_not_wait_for_a_later_send(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let region = pd.alloc_region(8, READ_WRITE)?;
    worker.post(a, Op::write(&region, region.remote()), 0)?;
    worker.post(a, Op::write(&region, region.remote()).signaled(), 1)?;
    worker.post(a, Op::send_inline(b"waits"), 2)?;
    assert_eq!(tags(&worker.successes::<2>()?), [0, 1]);
    worker.stays_quiet()?;
    worker.recv(b, pd.alloc_buf(8)?, 3)?;
    assert_eq!(tags(&worker.successes::<2>()?), [2, 3]);
    Ok(())
}
