//! Closing a region in a way that can be tried again.

use std::sync::Arc;

use super::Region;
use super::backing::Backing;
use super::use_count::StillUsed;
use crate::error::{Details, Error, ErrorKind};

/// Why [`Region::try_close`] or [`Region::into_vec`] failed, with the region unless that is gone.
/// It converts to [`Error`], which drops the region.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct CloseError {
    error: Error,
    region: Option<Region>,
}

impl CloseError {
    pub(super) fn untouched(error: Error, region: Region) -> Self {
        Self { error, region: Some(region) }
    }

    /// The class of the reason. Only `Busy` is worth a retry.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The reason.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The region, registered as before and with the same keys. It is `None` only if the
    /// deregistration itself failed: the memory is then leaked, and peers may still reach it.
    pub fn into_region(self) -> Option<Region> {
        self.region
    }
}

super::carries_error!(CloseError);

impl Region {
    /// Revokes the region's keys, unless it is in use. Where [`close`](Self::close) would leave a
    /// busy region to its last user, this hands it back, so that you learn when peers are locked out.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// # let far = pd.alloc_region(64, Access::REMOTE_WRITE)?;
    /// let mut region = pd.alloc_region(64, Access::REMOTE_READ)?;
    /// worker.post(a, Op::write(&region, far.remote()), 0)?;
    /// while let Err(error) = region.try_close() {
    ///     if error.kind() != ErrorKind::Busy {
    ///         return Err(error.into());
    ///     }
    ///     region = error.into_region().expect("a busy region comes back");
    ///     worker.wait(Duration::from_secs(30))?;
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `Busy` while there is a clone, an [owned slice](Self::owned_slice), an indirect key over it, or a
    ///   request that is not reported. Other registrations of the memory do not count. A key that is leaked
    ///   holds it for ever, so bound the retries.
    /// - `InvalidState` if it can never be closed: a queue that could not be destroyed has a request in
    ///   it, or this is a forked child.
    /// - The failure of `ibv_dereg_mr`, which alone does not hand the region back.
    #[doc(alias = "ibv_dereg_mr", alias = "revoke")]
    pub fn try_close(self) -> Result<(), CloseError> {
        self.unshared()?.end().map(drop)
    }

    /// The region, if no other handle and no request uses it. Neither can appear afterwards.
    pub(super) fn unshared(mut self) -> Result<Self, CloseError> {
        static BUSY: Details = Details::fixed(
            ErrorKind::Busy,
            "the region is still in use, by a clone, an owned slice, an indirect key or a request",
        );
        let checked = self.origin().require_here("closing a region").and_then(|()| {
            self.require_unshared().map_err(|why| match why {
                StillUsed::ForNow => Error::fixed(&BUSY),
                StillUsed::ForEver => Error::new(ErrorKind::InvalidState, super::region::LEAKED),
            })
        });
        match checked {
            Ok(()) => Ok(self),
            Err(error) => Err(CloseError::untouched(error, self)),
        }
    }

    /// Deregisters a region that is [unshared](Self::unshared), and returns its memory.
    pub(super) fn end(self) -> Result<Option<Arc<Backing>>, CloseError> {
        self.deregister().map_err(|error| CloseError { error, region: None })
    }
}
