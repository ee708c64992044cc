//! Indirect keys: one range of addresses over parts of several regions.

mod layout;
mod queue;
mod umr;

use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use verbs_core::provider::{self, ContextExt, ErrorExt, Handle, KeyParts, Origin, lock};
use verbs_core::{Access, Context, Pd, ProtectionDomain, Region, RegionSlice, Result};

use crate::devx::{self, Field};
use crate::sys;
use layout::Layout;
pub use layout::Strided;
use queue::Queue;

/// Makes indirect keys. Each is a [`Region`] whose bytes lie in other regions, so that scattered memory
/// is one range to a peer and to a [`Worker`](verbs_core::Worker).
///
/// A key's addresses start at 0, and the CPU cannot access it: copy through the regions below it, which
/// keep their own keys. It never changes, and it holds those regions until it is destroyed. It works
/// through every queue pair of the domain, and does not need its maker.
///
/// The maker has a small queue pair of its own, on which the device configures each key. So keep one
/// for many keys. Threads may share it, and take turns.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::mlx5::KeyMaker;
///
/// # let Pair { pd, mut worker, a, .. } = pair_on("mlx5:devx=on", Rc::new());
/// let head = pd.alloc_region(4, Access::REMOTE_WRITE)?;
/// let tail = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
/// let both = KeyMaker::new(&pd)?.list([&head, &tail], Access::REMOTE_WRITE)?;
///
/// worker.post(a, Op::write_inline(b"one range", both.remote()), 0)?;
/// # next_done(&mut worker).result()?;
/// assert_eq!(tail.to_vec(..5)?, b"range");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_create_mkey", alias = "mlx5dv_mkey", alias = "UMR")]
pub struct KeyMaker {
    /// `None` after a failure, until the next key.
    queue: Mutex<Option<Queue>>,
    pd: Pd,
    max_entries: usize,
    timeout: Duration,
    origin: Origin,
}

/// A key and everything that it may name.
type Key = Handle<sys::mlx5dv_mkey, KeyParts>;

impl KeyMaker {
    /// A maker of keys for `pd`, and for every parent domain that shares its keys.
    ///
    /// # Errors
    /// - `Unsupported` on another vendor's device, without DEVX, and before rdma-core 36.
    /// - `Unreachable` if no port is active: the queue pair sends nothing, but needs an address.
    /// - Those of creating a CQ and a queue pair.
    pub fn new(pd: &(impl ProtectionDomain + ?Sized)) -> Result<Self> {
        // A parent domain could take the queue pair's lock away, or put its rings in a GPU.
        let pd = provider::plain_domain(pd.as_pd());
        require_devx(pd.context())?;
        let queue = Queue::largest(&pd)?;
        Ok(Self {
            max_entries: queue.max_entries(),
            queue: Mutex::new(Some(queue)),
            pd,
            timeout: Duration::from_secs(5),
            origin: Origin::here(),
        })
    }

    /// How long to wait for the device to configure one key. The default is 5 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many entries one key can have: 52, or 20 on a device with short WQEs.
    pub fn max_entries(&self) -> usize {
        self.max_entries
    }

    /// A key whose bytes are those of `parts`, one after another. It returns when the key is ready.
    ///
    /// A part takes one [entry](Self::max_entries) for each 2 GiB that it has begun. Parts may overlap.
    /// A part may be of another key, if that is over plain regions. `REMOTE_WRITE` and `REMOTE_ATOMIC`
    /// imply `LOCAL_WRITE`, which reads into the key need.
    ///
    /// # Errors
    /// A failure leaves the regions as they were, and the maker usable.
    /// - `WrongDomain` for a part of another domain, and `PermissionDenied` for one whose region lacks
    ///   a right in `access`.
    /// - `TooManySges` for too many entries.
    /// - `InvalidInput` for no bytes, for a flag that is not a right, and with `REMOTE_ATOMIC` for a part
    ///   whose address or length is not a multiple of 8.
    /// - `Unsupported` for a region that is paged on demand, and for a third level of keys.
    /// - `RequestFailed` or `TimedOut` if the device does not configure the key. The next key then needs
    ///   a new queue pair, and can fail as [`new`](Self::new) does.
    /// - `DeviceGone` if the device is removed, and `InvalidState` in a forked child.
    #[doc(alias = "mlx5dv_wr_mr_list", alias = "mlx5dv_wr_set_mkey_layout_list")]
    pub fn list<'a>(
        &self,
        parts: impl IntoIterator<Item = impl Into<RegionSlice<'a>>>,
        access: Access,
    ) -> Result<Region> {
        let parts = parts.into_iter().map(Into::into);
        self.make(Layout::list(&self.pd, parts, access, self.max_entries)?)
    }

    /// A key that takes bytes from each of `parts` in turn, `rounds` times. The parts take an
    /// [entry](Self::max_entries) each, and one more between them.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// use rdma_verbs::mlx5::{KeyMaker, Strided};
    ///
    /// # let Pair { pd, mut worker, a, b, .. } = pair_on("mlx5:devx=on", Rc::new());
    /// # let (names, matrix) = (pd.alloc_region(3, Access::empty())?, pd.alloc_region(9, Access::empty())?);
    /// names.write(0, b"abc")?;
    /// matrix.write(0, b"123456789")?;
    /// let middle_column = Strided::new(matrix.slice(1..)?, 1).skip(2);
    /// let key = KeyMaker::new(&pd)?.interleave([Strided::new(&names, 1), middle_column], 3, Access::empty())?;
    ///
    /// worker.recv(b, pd.alloc_buf(64)?, 0)?;
    /// worker.post(a, Op::send(&key), 1)?;
    /// # let received = [(); 2].map(|()| next_done(&mut worker)).into_iter().find(|done| done.tag() == 0).unwrap();
    /// assert_eq!(received.data(), b"a2b5c8");
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`list`](Self::list), and:
    /// - `OutOfBounds` if the last round does not lie within a part.
    /// - `InvalidInput` for a count of 0, for a count and a skip that together exceed 65,535, and for
    ///   2³² rounds or more. With `REMOTE_ATOMIC`, counts and skips are multiples of 8.
    #[doc(alias = "mlx5dv_wr_mr_interleaved", alias = "mlx5dv_wr_set_mkey_layout_interleaved")]
    pub fn interleave<'a>(
        &self,
        parts: impl IntoIterator<Item = Strided<'a>>,
        rounds: usize,
        access: Access,
    ) -> Result<Region> {
        self.make(Layout::interleaved(
            &self.pd,
            parts.into_iter(),
            rounds,
            access,
            self.max_entries,
        )?)
    }

    /// Destroys the maker's queues now and reports a failure, which dropping does not. Its keys live on.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    pub fn close(self) -> Result<()> {
        let queue = self.queue.into_inner().unwrap_or_else(PoisonError::into_inner);
        queue.map_or(Ok(()), Queue::close)
    }

    fn make(&self, Layout { parts, table }: Layout) -> Result<Region> {
        // Before the lock, which a thread that the child lacks may hold.
        self.origin.require_here("making a key")?;
        let access = parts.access();
        let (key, number) = self.create(parts, table.slots())?;

        let mut held = lock(&self.queue);
        let renew = || Queue::new(&self.pd, self.max_entries);
        let mut queue = held.take().map_or_else(renew, Ok)?;
        let wqe = umr::wqe(queue.qp_num(), number, access, &table);
        // SAFETY: the layout has checked that the table fits, and `key` holds all that it names. The key
        // outlives the request: that has either completed, or its queue is destroyed first.
        if let Err(error) = unsafe { queue.run(&wqe, self.timeout) } {
            // The drop of a region's owner may call this maker.
            drop(held);
            return Err(match queue.abandon(key) {
                Ok(()) => error,
                Err(leak) => error.because(leak),
            });
        }
        *held = Some(queue);
        // SAFETY: the device has given the key that number, those rights and that table, whose length is
        // not 0. Nothing else has its handle, and no peer may invalidate it.
        Ok(unsafe { provider::region_of_key(key, number, table.len()) })
    }

    /// A key that reaches nothing yet, and the number to configure it with.
    ///
    /// A new key may have the index of a destroyed one. Its tag, the low byte of its number, is then all
    /// that keeps a peer with the old number out of the new memory. libmlx5 leaves every tag at 0.
    fn create(&self, parts: KeyParts, slots: usize) -> Result<(Key, u32)> {
        static NEXT_TAG: AtomicU8 = AtomicU8::new(1);
        let destroy = sys::functions()?.mlx5dv_destroy_mkey.named()?;
        let (raw, tag) = match self.create_with(sys::MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG, slots)
        {
            // The kernel, or a libmlx5 before release 43, cannot change a tag.
            Err(error) if error.errno() == Some(libc::EOPNOTSUPP) => {
                (self.create_with(0, slots)?, 0)
            }
            other => (other?, NEXT_TAG.fetch_add(1, Ordering::Relaxed)),
        };
        // SAFETY: the key is new, and this is its library's destructor.
        Ok(unsafe {
            (self.pd.context().own(raw, destroy, parts), raw.as_ref().lkey | u32::from(tag))
        })
    }

    fn create_with(&self, flags: u32, slots: usize) -> Result<NonNull<sys::mlx5dv_mkey>> {
        let create = sys::functions()?.mlx5dv_create_mkey.get()?;
        let mut attr = sys::mlx5dv_mkey_init_attr {
            pd: self.pd.as_raw().cast(),
            create_flags: sys::MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | flags,
            max_entries: slots as u16,
        };
        // SAFETY: `new` found the domain's device to be libmlx5's, and `attr` is a local.
        self.pd.context().pointer("mlx5dv_create_mkey", || unsafe { create(&mut attr) })
    }
}

/// Keys are DEVX objects. libmlx5 does not say whether it was granted DEVX, but without that the kernel
/// refuses even the command that does nothing.
fn require_devx(context: &Context) -> Result<()> {
    const NOP: u64 = 0x80d;
    sys::functions_for(context.device())?;
    let mut input = [0; 16];
    Field::OPCODE.set(&mut input, NOP);
    // SAFETY: the command does nothing.
    match unsafe { devx::general_command(context, &input, &mut [0; 16]) } {
        // With a status, the firmware has answered.
        Err(error) if error.status().is_none() => Err(error.of_valid_command("indirect keys need")),
        _ => Ok(()),
    }
}

impl fmt::Debug for KeyMaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyMaker")
            .field("device", &self.pd.context().name())
            .field("max_entries", &self.max_entries)
            .finish_non_exhaustive()
    }
}
