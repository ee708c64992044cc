//! Parent domains with allocators. The allocators alone are tested in their own crate.

mod domains;
mod faults;
mod kinds;

use crate::fixture::*;
use crate::harness::{Env, Result};
use rdma_verbs::Allocator;
use rdma_verbs::prelude::*;

/// A parent domain with `allocator`, on a context of its own.
fn domain(env: &Env, allocator: impl Allocator) -> rdma_verbs::Result<ParentDomain> {
    ParentDomain::builder(&env.open()?.alloc_pd()?).allocator(allocator).build()
}

/// Creates a CQ, an SRQ and two RC queue pairs on `domain`, and verifies messages both ways: into
/// a queue pair's own ring, and into the SRQ's. Every ring wraps.
fn traffic(env: &Env, domain: &ParentDomain) -> Result<Worker> {
    let mut worker = worker_on(env, domain, CqOptions::new(7).parent_domain(domain))?;
    let (srq, spec) = (worker.create_srq(&SrqOptions::new(2))?, reliable(env));
    let spec = spec.send_depth(2).recv_depth(2);
    let (a, b) = connect(&mut worker, spec.clone(), spec.srq(srq))?;
    for round in 0..env.size(70, 6) {
        let (there, back) = (pattern(round, 3 * round as usize), pattern(!round, 300));
        worker.recv(srq, domain.alloc_buf(300)?, 0)?;
        worker.recv(a, domain.alloc_buf(300)?, 1)?;
        worker.post(a, Op::send(domain.buf_from(&there)?), 2)?;
        worker.post(b, Op::send(domain.buf_from(&back)?), 3)?;
        let [at_b, at_a, _, _] = worker.successes()?;
        assert_same(at_b.data(), &there);
        assert_same(at_a.data(), &back);
    }
    Ok(worker)
}

/// The blocks that [`traffic`] takes: four rings, and a doorbell record for each.
const BLOCKS: usize = 8;
