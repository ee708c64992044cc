//! A clean run under memcheck means something only if memcheck sees the device's own accesses.

use crate::fixture::{Pair, Reports, region_of};
use crate::harness::{Env, Link, MEMCHECK_FOUND_ERRORS, Result, peer, test};
use rdma_verbs::prelude::*;

// Has the device write into heap memory, which it first frees if told to.
peer!(write_into_the_heap);
fn write_into_the_heap(env: &Env, link: &mut Link) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let mut memory = vec![0_u8; 256];
    // SAFETY: none if the memory is freed below, which is the point. Only memcheck runs this, and
    // it keeps freed blocks out of use.
    let target =
        unsafe { Region::from_raw(&pd, memory.as_mut_ptr(), 256, Access::REMOTE_WRITE, ()) }?;
    let source = region_of(&pd, &[1; 256], Access::empty())?;
    let _kept = (link.recv()? == b"keep").then_some(memory);
    worker.post(a, Op::write(&source, target.remote()), 0)?;
    worker.successes::<1>()?;
    Ok(target.close()?)
}

test!(memcheck_catches_a_write_into_freed_memory, Sim, Rdma, Memcheck);
fn memcheck_catches_a_write_into_freed_memory(env: &Env) -> Result {
    for (order, code) in [("keep", 0), ("free", MEMCHECK_FOUND_ERRORS)] {
        let mut peer = env.peer(write_into_the_heap)?;
        peer.send(order)?;
        assert_eq!(peer.wait()?.code(), Some(code), "when told to {order} it");
    }
    Ok(())
}
