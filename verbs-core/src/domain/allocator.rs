//! User allocators for a parent domain, and the C callbacks that drive them.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::lock;
use crate::memory::Block;
use crate::sys;

/// Supplies the memory of a parent domain's rings and doorbell records.
///
/// The trait is safe, and a closure can be one. The library checks each block's size and
/// alignment, zeroes it, and drops it when the provider frees it. An error, a panic or a bad block
/// fails that one creation with `OutOfMemory`.
///
/// It is called on the thread that creates the queue, so on several at once.
pub trait Allocator: Send + Sync + 'static {
    /// Answers one request.
    ///
    /// # Errors
    /// Any error is a refusal, and becomes the cause of that `OutOfMemory`.
    fn allocate(&self, request: AllocRequest) -> Result<Allocation>;
}

impl<F: Fn(AllocRequest) -> Result<Allocation> + Send + Sync + 'static> Allocator for F {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        self(request)
    }
}

impl<A: Allocator + ?Sized> Allocator for Arc<A> {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        A::allocate(self, request)
    }
}

/// What a provider asks an [`Allocator`] for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocRequest {
    /// The least size in bytes. From a provider it is never 0, and need not be a multiple of the
    /// alignment.
    pub size: usize,
    /// The least alignment in bytes.
    pub align: usize,
    /// What the memory is for. The upper half is the driver's id, and the lower half is the
    /// driver's own; each provider crate has the constants.
    pub resource_type: u64,
}

impl AllocRequest {
    /// A request, for calling an allocator yourself.
    pub fn new(size: usize, align: usize, resource_type: u64) -> Self {
        Self { size, align, resource_type }
    }
}

/// An [`Allocator`]'s answer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Allocation {
    /// Use this memory.
    Block(Block),
    /// Let the provider allocate as it would without an allocator.
    #[doc(alias = "IBV_ALLOCATOR_USE_DEFAULT")]
    UseDefault,
}

impl From<Block> for Allocation {
    fn from(block: Block) -> Self {
        Self::Block(block)
    }
}

const USE_DEFAULT: *mut c_void = ptr::without_provenance_mut(usize::MAX);

thread_local! {
    /// Why this thread's last allocation failed. C has no way to carry that back to the caller.
    static FAULT: Cell<Option<String>> = const { Cell::new(None) };
    /// The blocks that the provider has freed in the destroy that is under way. It has no destructor,
    /// so it still works while the thread ends.
    static FREED: Cell<Option<ManuallyDrop<Vec<Block>>>> = const { Cell::new(None) };
}

/// Runs a destroy, and only then drops the blocks that it has freed. A block's owner is the user's
/// code, which must not run under the locks that a destroy holds.
pub(crate) fn dropping_blocks_after<T>(destroy: impl FnOnce() -> T) -> T {
    let outer = FREED.replace(Some(ManuallyDrop::default()));
    let result = destroy();
    for block in FREED.replace(outer).map(ManuallyDrop::into_inner).unwrap_or_default() {
        contained(|| drop(block));
    }
    result
}

/// Runs a creation, and if an allocator made it fail, says so in the error.
pub(crate) fn blaming_allocator<T>(create: impl FnOnce() -> Result<T>) -> Result<T> {
    let take = || FAULT.try_with(Cell::take).ok().flatten();
    take();
    create().map_err(|error| match take() {
        Some(fault) => error.with_kind(ErrorKind::OutOfMemory).because(fault),
        None => error,
    })
}

/// The state behind the C callbacks: the allocator, and the blocks that the provider holds.
pub(super) struct Callbacks {
    blocks: Mutex<HashMap<usize, Block>>,
    allocator: Box<dyn Allocator>,
}

impl Callbacks {
    /// Points `attr` at the result, which must outlive the parent domain.
    pub(super) fn install(
        allocator: Box<dyn Allocator>,
        attr: &mut sys::ibv_parent_domain_init_attr,
    ) -> Arc<Self> {
        let callbacks = Arc::new(Self { blocks: Mutex::default(), allocator });
        attr.comp_mask |= sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        attr.pd_context = Arc::as_ptr(&callbacks).cast_mut().cast();
        attr.alloc = Some(alloc);
        attr.free = Some(free);
        callbacks
    }

    /// The same allocator, for another parent domain.
    pub(super) fn share(self: &Arc<Self>) -> impl Allocator + use<> {
        let shared = Arc::clone(self);
        move |request: AllocRequest| shared.allocator.allocate(request)
    }

    fn allocate(&self, request: AllocRequest) -> Result<*mut c_void, String> {
        let mut block = match self.allocator.allocate(request) {
            Ok(Allocation::Block(block)) => block,
            Ok(Allocation::UseDefault) => return Ok(USE_DEFAULT),
            Err(error) => return Err(format!("refused ({error})")),
        };
        let start = block.as_ptr();
        if block.len() < request.size {
            return Err(format!("gave a short block of {} bytes for", block.len()));
        }
        if start.addr() % request.align.max(1) != 0 {
            return Err(format!("gave a misaligned block at {start:p} for"));
        }
        // libmlx5 does not clear memory from an allocator, and reads a dirty ring as completions.
        block.zero(request.size).map_err(|_| "gave a block of the parent of this fork for")?;
        lock(&self.blocks).insert(start.addr(), block);
        Ok(start.cast())
    }
}

/// Runs user code from a C callback, through which nothing may unwind.
fn contained<T>(run: impl FnOnce() -> T) -> Option<T> {
    let mut payload = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(value) => return Some(value),
        Err(payload) => payload,
    };
    // A payload's own destructor can panic too, and so on for ever.
    for _ in 0..4 {
        payload = catch_unwind(AssertUnwindSafe(|| drop(payload))).err()?;
    }
    std::mem::forget(payload);
    None
}

unsafe extern "C" fn alloc(
    _pd: *mut sys::ibv_pd,
    context: *mut c_void,
    size: usize,
    align: usize,
    resource_type: u64,
) -> *mut c_void {
    // A QP without queues asks for nothing, and libmlx5 would take a refusal of that as success.
    if size == 0 {
        return USE_DEFAULT;
    }
    // SAFETY: `install` set the context, and the parent domain keeps it alive.
    let callbacks = unsafe { &*context.cast::<Callbacks>() };
    let answer = contained(|| callbacks.allocate(AllocRequest { size, align, resource_type }));
    answer.unwrap_or_else(|| Err("panicked on".to_owned())).unwrap_or_else(|what| {
        let fault = format!(
            "the parent domain's allocator {what} a request of {size} bytes aligned to {align}, \
             of resource type {resource_type:#x}"
        );
        // This fails only while the thread is ending, and then the errno has to do.
        let _ = FAULT.try_with(|slot| slot.set(Some(fault)));
        sys::call::set_errno(libc::ENOMEM);
        ptr::null_mut()
    })
}

unsafe extern "C" fn free(_pd: *mut sys::ibv_pd, context: *mut c_void, block: *mut c_void, _: u64) {
    // SAFETY: `install` set the context, and the parent domain keeps it alive.
    let callbacks = unsafe { &*context.cast::<Callbacks>() };
    let block = lock(&callbacks.blocks).remove(&block.addr());
    if let Some(mut freed) = FREED.take() {
        freed.extend(block);
        return FREED.set(Some(freed));
    }
    // A creation that is unwinding has its errno set already, and its fault recorded.
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let fault = FAULT.try_with(Cell::take).ok().flatten();
    contained(|| drop(block));
    let _ = FAULT.try_with(|slot| slot.set(fault));
    sys::call::set_errno(errno);
}
