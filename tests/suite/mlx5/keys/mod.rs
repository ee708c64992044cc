//! Indirect keys. `faults::keys` has the tests of who owns their memory.

mod by_hand;
mod refusals;
mod traffic;
mod traps;

use crate::fixture::*;
use crate::harness::{Env, Result};
use rdma_verbs::mlx5::KeyMaker;
use rdma_verbs::prelude::*;
use rdma_verbs::{DmaBuf, WcStatus};
use std::fs::File;
use std::os::fd::AsFd;

const GIB: usize = 1 << 30;

/// A connected pair, and a maker of keys for its domain.
fn pair_and_maker(env: &Env) -> Result<(Pair, KeyMaker)> {
    let pair = Pair::new(env)?;
    let maker = KeyMaker::new(&pair.pd)?;
    Ok((pair, maker))
}

/// Regions of these sizes, each with a pattern of its own.
fn regions<const N: usize>(pd: &Pd, lens: [usize; N]) -> Result<[Region; N]> {
    let all = (0..).zip(lens).map(|(seed, len)| region_of(pd, &pattern(seed, len), READ_WRITE));
    Ok(all.collect::<Result<Vec<_>, _>>()?.try_into().expect("there is one for each size"))
}

/// The bytes of the regions, one after another.
fn joined<'a>(regions: impl IntoIterator<Item = &'a Region>) -> Result<Vec<u8>> {
    let all = regions.into_iter().map(|region| region.to_vec(..));
    Ok(all.collect::<Result<Vec<_>, _>>()?.concat())
}

/// A sparse file that stands in for a GPU's memory, and a region of it.
fn gpu(pd: &Pd, len: usize) -> Result<(File, Region)> {
    let file = tempfile::tempfile()?;
    file.set_len(len as u64)?;
    let region = Region::from_dma_buf(pd, DmaBuf::new(file.as_fd(), 0, len), READ_WRITE)?;
    Ok((file, region))
}

impl Pair {
    /// What a peer reads in `range`, or `None` if it is refused. The pair is then connected anew.
    fn peek(&mut self, range: RemoteRegion) -> Result<Option<Vec<u8>>> {
        self.worker.post(self.a, Op::read(self.pd.alloc_buf(range.len())?, range), 0)?;
        let done = self.worker.report()?;
        let Err(failure) = done.result() else { return Ok(Some(done.data().to_vec())) };
        assert_eq!(failure.status(), WcStatus::REM_ACCESS_ERR);
        self.worker.close_qp(self.a)?;
        self.worker.close_qp(self.b)?;
        (self.a, self.b) = connect(&mut self.worker, Rc::new().into(), Rc::new().into())?;
        while self.worker.poll()?.is_some() {}
        Ok(None)
    }

    /// Writes `bytes` to `range`, as a peer.
    fn poke(&mut self, range: RemoteRegion, bytes: &[u8]) -> Result {
        self.worker.post(self.a, Op::write(self.pd.buf_from(bytes)?, range), 0)?;
        self.worker.successes::<1>().map(drop)
    }
}
