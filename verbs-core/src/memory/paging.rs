//! On-demand paging (ODP): prefetching, and the region of the whole address space.

use std::ops::RangeBounds;

use super::backing::{Backing, Place};
use super::{Access, Region};
use crate::domain::ProtectionDomain;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::sys::{self, inline};

/// `IBV_ADVISE_MR_FLAG_FLUSH`.
const FLUSH: u32 = 1;

/// An SGE's length has 32 bits, and the list's 16.
const LONGEST_SGE: usize = 1 << 31;
const LONGEST_PREFETCH: usize = 2048 * LONGEST_SGE;

/// What [`Region::prefetch`] prepares pages for.
#[doc(alias = "ibv_advise_mr_advice")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Prefetch {
    /// For the device to read.
    Read,
    /// For the device to read and write.
    Write,
    /// Gives the device the pages that are present already, and faults none in.
    NoFault,
}

impl Region {
    /// Registers the process's whole address space, present and future, for on-demand paging. An offset
    /// in the region is an address, so any memory can be posted without a registration of its own. The
    /// region's copies and atomics give `Unsupported`. `ON_DEMAND` is implied.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, b, .. } = pair_on("mlx5:odp=on", Rc::new());
    /// # worker.recv(b, pd.alloc_buf(64)?, 0)?;
    /// static GREETING: [u8; 5] = *b"hello";
    /// // SAFETY: peers get no right, and the only request reads a static.
    /// let everything = unsafe { Region::implicit(&pd, Access::empty()) }?;
    /// let start = GREETING.as_ptr().expose_provenance();
    /// worker.post(a, Op::send(everything.slice(start..start + 5)?), 1)?;
    /// # for _ in 0..2 { next_done(&mut worker).result()?; }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Safety
    /// The key follows addresses, so it reaches whatever is mapped at one when the device gets there.
    /// For this region and all that are made from it:
    /// - Each range that a request names stays allocated until the device is done with the request.
    ///   Meanwhile no Rust reference to it exists if the request writes it, and no `&mut` if it reads it.
    /// - A report of success proves that the device is done, and one of failure does not: a worker that
    ///   cannot destroy a queue reports its requests as flushed, and leaks their memory, which this region
    ///   does not own. So after a failure, or with no report, keep the range until closing that queue,
    ///   the worker or the region has succeeded.
    /// - What the device writes may be any bytes, so the range holds nothing for which some are invalid.
    /// - With a remote right, the same holds for whatever any peer of the domain accesses. Nothing limits
    ///   that: a peer can reach every stack and all of the heap.
    ///
    /// # Errors
    /// `Unsupported` without [`DeviceAttr::implicit_odp`](crate::DeviceAttr::implicit_odp).
    #[doc(alias = "ibv_reg_mr", alias = "IBV_ODP_SUPPORT_IMPLICIT")]
    pub unsafe fn implicit(pd: &(impl ProtectionDomain + ?Sized), access: Access) -> Result<Self> {
        let (place, granted) = (Place::Everywhere, access.with_implied());
        // SAFETY: the caller's promise.
        let backing = unsafe { Backing::new(place, (0, usize::MAX), granted, Box::new(())) };
        Self::of_backing(pd.as_pd().core(), &backing, access, false)
    }

    /// Faults in a range of a region that has `ON_DEMAND`, so that requests do not stall on it, and
    /// waits for that. The pages are not pinned, and the kernel may take them away again.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # use rdma_verbs::Prefetch;
    /// # let Rig { pd, .. } = rig("mlx5:odp=on");
    /// let region = pd.alloc_region(1 << 30, Access::REMOTE_WRITE | Access::ON_DEMAND)?;
    /// region.prefetch(..1 << 20, Prefetch::Write)?;
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `OutOfBounds`; `PermissionDenied` for `Write` without `LOCAL_WRITE`.
    /// - `InvalidInput` without `ON_DEMAND`, for more than 4 TiB, or if part of the range is not mapped.
    /// - `Unsupported` if the provider or the kernel cannot prefetch, and for an indirect key.
    #[doc(alias = "ibv_advise_mr")]
    pub fn prefetch(&self, range: impl RangeBounds<usize>, advice: Prefetch) -> Result<()> {
        self.advise(range, advice, FLUSH)
    }

    /// As [`prefetch`](Self::prefetch), but leaves the work to the kernel and returns at once.
    ///
    /// # Errors
    /// Those of `prefetch`, except that a page which is not mapped goes unreported.
    #[doc(alias = "ibv_advise_mr")]
    pub fn start_prefetch(&self, range: impl RangeBounds<usize>, advice: Prefetch) -> Result<()> {
        self.advise(range, advice, 0)
    }

    fn advise(&self, range: impl RangeBounds<usize>, advice: Prefetch, flags: u32) -> Result<()> {
        let (slice, pd) = (self.slice(range)?, self.registration("prefetching")?.mr().pd());
        let (context, len) = (pd.context(), slice.len());
        let refuse = |kind, cause| Err(context.error(kind, cause));
        self.origin().require_here("prefetching")?;
        if !self.access().contains(Access::ON_DEMAND) {
            return refuse(ErrorKind::InvalidInput, "only a region with ON_DEMAND is prefetched");
        }
        if advice == Prefetch::Write && !self.access().contains(Access::LOCAL_WRITE) {
            return refuse(ErrorKind::PermissionDenied, "a prefetch for writing needs LOCAL_WRITE");
        }
        if len > LONGEST_PREFETCH {
            return refuse(ErrorKind::InvalidInput, "one prefetch covers at most 4 TiB");
        }
        if len == 0 {
            return Ok(());
        }
        let sge = |start: usize| slice.slice(start..len.min(start + LONGEST_SGE))?.sge();
        let mut sges = (0..len).step_by(LONGEST_SGE).map(sge).collect::<Result<Vec<_>>>()?;
        let advice = match advice {
            Prefetch::Read => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
            Prefetch::Write => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
            Prefetch::NoFault => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
        };
        let (list, count) = (sges.as_mut_ptr().cast(), sges.len() as u32);
        // SAFETY: the domain is live, an `Sge` is an `ibv_sge`, and a prefetch changes no byte.
        let call = || unsafe { inline::ibv_advise_mr(pd.raw(), advice, flags, list, count) };
        context.status("ibv_advise_mr", call).map_err(|error| match error.errno() {
            Some(libc::EFAULT) => error.because("part of the range is not mapped for that"),
            _ => error,
        })
    }
}
