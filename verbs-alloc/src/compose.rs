//! Allocators that leave the memory to others.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use verbs_core::{AllocRequest, Allocation, Allocator, Result};

/// An allocator from a closure. A closure is one as it is; this saves writing out its types.
///
/// ```
/// use rdma_verbs::Allocation;
///
/// let large_from_the_heap = rdma_verbs::alloc::from_fn(|request| {
///     if request.size < 4096 {
///         return Ok(Allocation::UseDefault);
///     }
///     Ok(rdma_verbs::alloc::posix_memalign(request.size, request.align)?.into_block()?.into())
/// });
/// ```
pub fn from_fn<F>(allocate: F) -> F
where
    F: Fn(AllocRequest) -> Result<Allocation> + Send + Sync + 'static,
{
    allocate
}

/// Leaves every request to the provider.
#[doc(alias = "IBV_ALLOCATOR_USE_DEFAULT")]
#[derive(Clone, Copy, Debug, Default)]
pub struct UseDefault;

impl Allocator for UseDefault {
    fn allocate(&self, _: AllocRequest) -> Result<Allocation> {
        Ok(Allocation::UseDefault)
    }
}

/// Chooses an allocator by the request's resource type.
///
/// ```
/// # const RES_TYPE_DBR: u64 = 0x1_0000_0003;
/// use rdma_verbs::alloc::{Arena, HugePages, Router};
///
/// let (doorbells, fd) = Arena::shared(64 << 10)?;
/// let allocator = Router::new(HugePages::new()).route(RES_TYPE_DBR, doorbells);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Router {
    routes: BTreeMap<u64, Arc<dyn Allocator>>,
    otherwise: Arc<dyn Allocator>,
}

impl Router {
    /// Sends every type that has no route to `otherwise`.
    pub fn new(otherwise: impl Allocator) -> Self {
        Self { routes: BTreeMap::new(), otherwise: Arc::new(otherwise) }
    }

    /// Sends `resource_type` to `allocator`, in place of any earlier route. Its refusal is final.
    pub fn route(mut self, resource_type: u64, allocator: impl Allocator) -> Self {
        self.routes.insert(resource_type, Arc::new(allocator));
        self
    }
}

impl Allocator for Router {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        self.routes.get(&request.resource_type).unwrap_or(&self.otherwise).allocate(request)
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Router({:x?})", self.routes.keys())
    }
}
