//! Regions of memory that the program owns, and gets back.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::backing::Backing;
use super::{Access, Block, CloseError, Region, WhenFull};
use crate::barrier;
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// Why [`Region::from_vec`] failed, with the vector. It converts to [`Error`], which drops that.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct FromVecError {
    error: Error,
    bytes: Vec<u8>,
}

impl FromVecError {
    /// The class of the reason.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The reason.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The vector, as it was.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }
}

super::carries_error!(FromVecError);

/// The owner of a lent vector's region.
struct Lent {
    bytes: Vec<u8>,
    /// What is registered in the vector's place, and is as long.
    stand_in: Option<Block>,
}

impl Region {
    /// Registers the bytes of a `Vec<u8>` or a `Box<[u8]>` where they are, with their contents.
    /// [`into_vec`](Self::into_vec) gives the allocation back. `LOCAL_WRITE` is implied.
    ///
    /// Where rdma-core's [fork protection](crate::Library::fork_status) is enabled, registering part of
    /// the heap would take its neighbours away from every child. A copy in pages of its own is then
    /// registered instead, and `into_vec` copies it back.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// let region = Region::from_vec(&pd, b"hello world".to_vec(), Access::REMOTE_WRITE)?;
    /// // A peer that has `region.remote()` writes into it.
    /// # worker.post(a, Op::write_inline(b"HELLO", region.remote()), 0)?;
    /// # next_done(&mut worker).result()?;
    /// assert_eq!(region.into_vec()?, b"HELLO world");
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if it is empty, `MemoryLimit`, or another failure of `ibv_reg_mr`. The error has the vector.
    #[doc(alias = "ibv_reg_mr", alias = "from_box")]
    pub fn from_vec(
        pd: &(impl ProtectionDomain + ?Sized),
        bytes: impl Into<Vec<u8>>,
        access: Access,
    ) -> Result<Self, FromVecError> {
        let (pd, mut bytes) = (pd.as_pd().core(), bytes.into());
        let stand_in = match stand_in(pd, &bytes) {
            Ok(stand_in) => stand_in,
            Err(error) => return Err(FromVecError { error, bytes }),
        };
        let start = stand_in.as_ref().map_or_else(|| bytes.as_mut_ptr(), Block::as_ptr);
        let (len, owner) = (bytes.len(), Box::new(Lent { bytes, stand_in }));
        // SAFETY: the bytes are writable and the owner's alone. Moving it leaves them in place, and
        // nothing looks into it before `into_owner` has found it unregistered.
        let backing = unsafe { Self::backing_at(start, len, Backing::ANY_ACCESS, owner) };
        Self::of_backing(pd, &backing, access | Access::LOCAL_WRITE, true).map_err(|error| {
            let lent = backing.into_owner::<Lent>().expect("a failed registration holds nothing");
            FromVecError { error, bytes: lent.bytes }
        })
    }

    /// Deregisters a region of [`from_vec`](Self::from_vec), and returns its vector with what the
    /// region held: the same allocation, length and capacity. No peer can reach it any more. For a
    /// `Box<[u8]>`, `into_boxed_slice` then costs nothing.
    ///
    /// # Errors
    /// Those of [`try_close`](Self::try_close), and these, which hand the region back too:
    /// - `Busy` while the memory has [another registration](Self::register_on), and `InvalidState` if
    ///   one could not be deregistered. One that a leaked queue holds stays for ever, so bound the retries.
    /// - `InvalidInput` if the memory is not a vector's.
    pub fn into_vec(self) -> Result<Vec<u8>, CloseError> {
        let is_lent = |own: &super::backing::Registration| own.backing().owner.is::<Lent>();
        if !self.registration("").is_ok_and(is_lent) {
            let error =
                Error::new(ErrorKind::InvalidInput, "the region was not made from a vector");
            return Err(CloseError::untouched(error.with_remedy("copy it with `to_vec`"), self));
        }
        // In this order, since another handle could still add a registration.
        let region = self.unshared()?;
        if let Err(error) = region.require_only_registration() {
            return Err(CloseError::untouched(error, region));
        }
        let lent = region.end()?.and_then(Backing::into_owner::<Lent>);
        let Lent { mut bytes, stand_in } = lent.expect("it was the vector's last registration");
        barrier::acquire();
        if let Some(block) = stand_in {
            // SAFETY: the block is as long as the vector, and no device has it any more.
            unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(block.as_ptr(), bytes.len()) };
        }
        Ok(bytes)
    }

    fn require_only_registration(&self) -> Result<()> {
        let own = self.registration("taking the vector back")?;
        if own.backing().is_leaked() {
            let cause = "the memory is leaked: another registration of it could not be ended";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        if !own.is_the_only_one() {
            return Err(Error::new(ErrorKind::Busy, "the memory has another registration"));
        }
        Ok(())
    }
}

/// A copy of `bytes` in pages of its own, if a child would otherwise lack pages of the heap.
fn stand_in(pd: &PdCore, bytes: &[u8]) -> Result<Option<Block>> {
    // This keeps libhbl's own verbs from giving the answer that is remembered for libibverbs.
    pd.context().require_data_path("registering memory")?;
    if bytes.is_empty() || !hides_registered_pages(pd) {
        return Ok(None);
    }
    let block = WhenFull::ReleaseIdle.run(|| Block::pages(bytes.len()))?;
    // SAFETY: the block is new, and that long.
    unsafe { block.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(Some(block))
}

/// Whether libibverbs may keep registered pages from children.
fn hides_registered_pages(pd: &PdCore) -> bool {
    // Each query asks the kernel, and the answer is fixed once a device is open. 0 is "not asked yet".
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(Relaxed) == 0 {
        let hides = pd.context().device().library().hides_registered_pages();
        ANSWER.store(1 + u8::from(hides), Relaxed);
    }
    ANSWER.load(Relaxed) == 2
}
