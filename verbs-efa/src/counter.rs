//! Completion counters in memory of the caller's choice.

use std::fmt;
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use verbs_core::provider::{self, ContextExt};
use verbs_core::{Access, CompCntr, CompCntrType, Context, Error, ErrorKind, Region, Result};

use crate::{EfaContext, EfaFlags, sys};

const WORD: usize = size_of::<u64>();

/// Eight aligned bytes for the device to keep a count in, as a native-endian integer.
#[doc(alias = "efadv_memory_location")]
pub struct CounterMemory<'fd> {
    /// Where the CPU finds the word, if it can.
    address: Option<NonNull<u64>>,
    dma_buf: Option<(BorrowedFd<'fd>, u64)>,
    owner: Box<dyn Send + Sync>,
}

// SAFETY: the address is only handed to libefa, and `owner`, which keeps it valid, is `Send`.
unsafe impl Send for CounterMemory<'_> {}
// SAFETY: a shared `CounterMemory` gives no access to the word.
unsafe impl Sync for CounterMemory<'_> {}

impl<'fd> CounterMemory<'fd> {
    /// The word at `offset` in writable host memory, which the counter keeps alive.
    /// [`Region::load_u64`] then reads the count, and so can a peer that may read the region.
    ///
    /// # Errors
    /// `OutOfBounds` if the word is not in the region, and `InvalidInput` if it is not aligned.
    /// `Unsupported` if the CPU cannot reach the region, and `PermissionDenied` if that lacks
    /// `LOCAL_WRITE`.
    pub fn region(region: &Region, offset: usize) -> Result<Self> {
        region.slice(offset..)?.slice(..WORD)?;
        let Some(start) = region.as_ptr() else {
            let cause = "the CPU cannot access the region; give the counter its dma-buf instead";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        };
        if !region.access().contains(Access::LOCAL_WRITE) {
            let cause = "the region was registered without LOCAL_WRITE";
            return Err(Error::new(ErrorKind::PermissionDenied, cause));
        }
        // SAFETY: the word lies in the region, whose clone keeps it mapped and writable. A region
        // lends out no reference to its bytes, and expects the device to change them.
        unsafe { Self::from_raw(start.add(offset).cast(), region.clone()) }
    }

    /// The word at `offset` in a dma-buf, such as GPU memory. The descriptor may be closed once the
    /// counter exists. The counter's reads and waits give `Unsupported`, unless the word is
    /// [mapped](Self::mapped_at).
    ///
    /// # Errors
    /// `InvalidInput` unless `offset` is a multiple of 8.
    pub fn dma_buf(fd: BorrowedFd<'fd>, offset: u64) -> Result<Self> {
        require_aligned("offset", offset)?;
        Ok(Self { address: None, dma_buf: Some((fd, offset)), owner: Box::new(()) })
    }

    /// The word at `address`. `owner` is dropped once the counter is destroyed, which is never if
    /// that fails.
    ///
    /// # Errors
    /// `InvalidInput` unless `address` is a multiple of 8.
    ///
    /// # Safety
    /// Until `owner` is dropped, the word stays mapped, readable and writable by the CPU, and is
    /// never copied on write. The program accesses it only with atomic or volatile loads.
    pub unsafe fn from_raw(
        address: NonNull<u64>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        require_aligned("address", address.addr().get() as u64)?;
        Ok(Self { address: Some(address), dma_buf: None, owner: Box::new(owner) })
    }

    /// Says where the CPU has mapped the word of a [dma-buf](Self::dma_buf), so that the counter can
    /// be read.
    ///
    /// # Errors
    /// `InvalidInput` unless `address` is a multiple of 8.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), and `address` is a mapping of that very word.
    pub unsafe fn mapped_at(
        self,
        address: NonNull<u64>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let mapping = unsafe { Self::from_raw(address, (self.owner, owner)) }?;
        Ok(Self { dma_buf: self.dma_buf, ..mapping })
    }

    fn is_same(&self, other: &Self) -> bool {
        let place = |memory: &Self| memory.dma_buf.map(|(fd, offset)| (fd.as_raw_fd(), offset));
        self.address.is_some() && self.address == other.address
            || self.dma_buf.is_some() && place(self) == place(other)
    }

    fn to_c(&self) -> sys::efadv_memory_location {
        let mut raw = sys::efadv_memory_location {
            ptr: self.address.map_or(ptr::null_mut(), |address| address.as_ptr().cast()),
            type_: sys::EFADV_MEMORY_LOCATION_VA as u8,
            ..Default::default()
        };
        if let Some((fd, offset)) = self.dma_buf {
            raw.type_ = sys::EFADV_MEMORY_LOCATION_DMABUF as u8;
            (raw.dmabuf.fd, raw.dmabuf.offset) = (fd.as_raw_fd(), offset);
        }
        raw
    }
}

impl fmt::Debug for CounterMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CounterMemory")
            .field("address", &self.address)
            .field("dma_buf", &self.dma_buf)
            .finish_non_exhaustive()
    }
}

fn require_aligned(what: &str, place: u64) -> Result<()> {
    if place.is_multiple_of(WORD as u64) {
        return Ok(());
    }
    let cause = format!("a counter's word at {what} {place:#x} is not aligned to {WORD} bytes");
    Err(Error::new(ErrorKind::InvalidInput, cause))
}

/// Where an [`EfaCompCntr`] keeps its counts. By default libefa has both.
#[doc(alias = "efadv_comp_cntr_init_attr")]
#[derive(Debug, Default)]
#[must_use]
pub struct EfaCompCntrOptions<'fd> {
    count: Option<CounterMemory<'fd>>,
    errors: Option<CounterMemory<'fd>>,
}

impl<'fd> EfaCompCntrOptions<'fd> {
    /// No external memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the count of successes in `memory`.
    #[doc(alias = "comp_cntr_ext_mem")]
    pub fn count_in(self, memory: CounterMemory<'fd>) -> Self {
        Self { count: Some(memory), ..self }
    }

    /// Keeps the count of failures in `memory`.
    #[doc(alias = "err_cntr_ext_mem")]
    pub fn errors_in(self, memory: CounterMemory<'fd>) -> Self {
        Self { errors: Some(memory), ..self }
    }
}

/// A [`CompCntr`] of requests, whose counts may be where a GPU kernel or a peer can watch them. It
/// dereferences to the `CompCntr`.
///
#[cfg_attr(rdma_core_65, doc = "```")]
#[cfg_attr(not(rdma_core_65), doc = "```no_run")]
/// # use verbs_doctest::*;
/// # use_rdma_core_65();
/// # let Rig { ctx, pd, mut worker, .. } = rig("efa");
/// use rdma_verbs::CompCntrOps;
/// use rdma_verbs::efa::{CounterMemory, EfaCompCntr, EfaCompCntrOptions, Srd};
///
/// let words = pd.alloc_region(8, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
/// let options = EfaCompCntrOptions::new().count_in(CounterMemory::region(&words, 0)?);
/// let received = EfaCompCntr::new(&ctx, options)?;
/// let qp = worker.create_qp(Srd::new().comp_cntr(&received, CompCntrOps::RECV))?;
/// assert_eq!(words.load_u64(0)?, 0);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct EfaCompCntr(CompCntr);

impl EfaCompCntr {
    /// Creates a counter, with both counts at 0 whatever their memory held.
    ///
    /// # Errors
    /// `Unsupported` if the device has no counters, and before rdma-core 65. `InvalidInput` if both
    /// counts are given the same word, and `OutOfMemory` if all counters are in use.
    #[doc(alias = "efadv_create_comp_cntr")]
    pub fn new(context: &Context, options: EfaCompCntrOptions<'_>) -> Result<Self> {
        let efa = EfaContext::for_use(context, "EfaCompCntr")?;
        efa.require(EfaFlags::COMP_CNTR, "completion counters", 65)?;
        let (verb, create) = efa.efadv.efadv_create_comp_cntr.named()?;
        let EfaCompCntrOptions { count, errors } = options;
        if count.as_ref().zip(errors.as_ref()).is_some_and(|(a, b)| a.is_same(b)) {
            return Err(efa.error(ErrorKind::InvalidInput, "the two counts need a word each"));
        }
        let mut own = sys::efadv_comp_cntr_init_attr::default();
        if let Some(memory) = &count {
            own.flags |= sys::EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM;
            own.comp_cntr_ext_mem = memory.to_c();
        }
        if let Some(memory) = &errors {
            own.flags |= sys::EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM;
            own.err_cntr_ext_mem = memory.to_c();
        }
        let owners = [count, errors].map(|memory| memory.map(|memory| memory.owner));
        let (kind, inlen) = (CompCntrType::REQUESTS, sys::inlen(&own));
        // SAFETY: the function makes a counter of this context, and `own` is a local of that length.
        // The owners keep the addresses in it valid, and the kernel takes its own hold on a dma-buf.
        let counter = unsafe {
            provider::create_comp_cntr_with(&efa, kind, verb, Box::new(owners), |attr| {
                create(efa.as_raw().cast(), attr, &mut own, inlen)
            })
        }?;
        // libefa does not clear external memory.
        if own.flags != 0 {
            counter.set(0)?;
            counter.set_err(0)?;
        }
        Ok(Self(counter))
    }

    /// As [`CompCntr::close`].
    ///
    /// # Errors
    /// `Busy` while a clone, a spec or a queue pair has it; the last of them then destroys it.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

impl Deref for EfaCompCntr {
    type Target = CompCntr;

    fn deref(&self) -> &CompCntr {
        &self.0
    }
}

impl From<EfaCompCntr> for CompCntr {
    fn from(counter: EfaCompCntr) -> Self {
        counter.0
    }
}
