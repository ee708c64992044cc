//! rdma-core's fork protection, which keeps a parent on the pages that its device has.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::PerProcess;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::lock;
use crate::sys::library::Library;
use crate::sys::{self, call};

crate::__open_enum! {
    /// Whether registered memory and the providers' rings stay the parent's after a `fork`.
    #[doc(alias = "ibv_fork_status")]
    pub struct ForkStatus(u32) {
        /// A page that the parent writes while a child shares it can part from the device's.
        DISABLED = sys::IBV_FORK_DISABLED => "disabled",
        /// libibverbs keeps such pages from children.
        ENABLED = sys::IBV_FORK_ENABLED => "enabled",
        /// The kernel gives a child its own copies at once, as Linux does from 5.12 on. Before rdma-core
        /// 51, libibverbs still keeps the pages from children if `RDMAV_FORK_SAFE` or another library asks.
        UNNEEDED = sys::IBV_FORK_UNNEEDED => "not needed",
    }
}

/// `ibv_fork_init` builds a tree without a lock, and every registration and queue reads that. So it
/// runs under this lock, and only while no device has been opened.
static TURN: PerProcess<Mutex<()>> = PerProcess::new();
static HAS_OPENED: AtomicBool = AtomicBool::new(false);

/// Ends the time in which protection can be turned on.
pub(crate) fn before_opening() {
    let _turn = lock(TURN.get());
    HAS_OPENED.store(true, Relaxed);
}

impl Library {
    /// Whether this process can `fork` while a device uses its memory.
    ///
    /// # Errors
    /// `Unsupported` before rdma-core 35.
    #[doc(alias = "ibv_is_fork_initialized")]
    pub fn fork_status(&self) -> Result<ForkStatus> {
        let _turn = lock(TURN.get());
        self.fork_status_in_turn()
    }

    /// Turns fork protection on, unless it is on already or is not needed. Call it before you open a
    /// device, and while no other thread uses libibverbs through another library.
    ///
    /// ```
    /// use rdma_verbs::{ForkStatus, Library};
    ///
    /// let library = Library::system()?;
    /// library.fork_init()?;
    /// assert_ne!(library.fork_status()?, ForkStatus::DISABLED);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidState` if it is too late.
    #[doc(alias = "ibv_fork_init")]
    pub fn fork_init(&self) -> Result<()> {
        let (init, _turn) = (self.verbs.ibv_fork_init.get()?, lock(TURN.get()));
        if self.fork_status_in_turn().is_ok_and(|status| status != ForkStatus::DISABLED) {
            return Ok(());
        }
        if HAS_OPENED.load(Relaxed) {
            return Err(too_late("a device has been opened"));
        }
        // SAFETY: no context of ours exists, and the lock keeps one from being opened.
        call::status("ibv_fork_init", || unsafe { init() }).map_err(|error| match error.errno() {
            Some(libc::EINVAL) => too_late("another library has registered memory"),
            _ => error,
        })
    }

    /// Whether libibverbs may keep registered pages from children. Ask only before a registration.
    pub(crate) fn hides_registered_pages(&self) -> bool {
        let _turn = lock(TURN.get());
        match self.fork_status_in_turn() {
            // Before release 51 protection can be on although it is not needed, and the status hides that.
            Ok(ForkStatus::UNNEEDED) if self.release() < Some(51) => {
                self.is_protection_on().unwrap_or(true)
            }
            Ok(status) => status == ForkStatus::ENABLED,
            Err(_) => true,
        }
    }

    /// Makes it too late for protection, as any registration does. `ibv_fork_init` then succeeds only if
    /// that is on already.
    fn is_protection_on(&self) -> Result<bool> {
        let (protect, init) = (self.dontfork_range.get()?, self.verbs.ibv_fork_init.get()?);
        // SAFETY: an empty range changes no page, and after it `ibv_fork_init` builds no tree.
        unsafe {
            protect(std::ptr::null_mut(), 0);
            Ok(init() == 0)
        }
    }

    fn fork_status_in_turn(&self) -> Result<ForkStatus> {
        let query = self.verbs.ibv_is_fork_initialized.get()?;
        // SAFETY: the function has no preconditions.
        Ok(ForkStatus::from_raw(unsafe { query() }))
    }
}

fn too_late(why: &str) -> Error {
    Error::new(ErrorKind::InvalidState, format!("it is too late for fork protection: {why}"))
        .with_remedy("ask for it first, or start the program with RDMAV_FORK_SAFE=1")
}
