//! Parent domains and thread domains.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::allocator::{Allocator, Callbacks};
use super::{Parents, Pd, PdCore, ProtectionDomain};
use crate::device::Context;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::Handle;
use crate::sys::{self, inline};

/// A promise to the provider that some queues are used by one thread at a time, for which it
/// drops their locks. It takes effect through a [`ParentDomain`].
#[doc(alias = "ibv_td")]
#[derive(Debug)]
pub struct ThreadDomain {
    handle: Handle<sys::ibv_td, Context>,
    claimed: AtomicBool,
}

impl ThreadDomain {
    /// The `struct ibv_td *`, valid as long as `self` or the parent domain that takes it is.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.raw().cast()
    }

    /// Frees the thread domain now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    #[doc(alias = "ibv_dealloc_td")]
    pub fn close(self) -> Result<()> {
        self.handle.close()
    }
}

impl Context {
    /// Allocates a thread domain.
    ///
    /// # Errors
    /// `Unsupported` if the provider has none.
    #[doc(alias = "ibv_alloc_td")]
    pub fn alloc_td(&self) -> Result<ThreadDomain> {
        let mut attr = sys::ibv_td_init_attr::default();
        let raw = self
            // SAFETY: the context is live and `attr` is a local.
            .pointer("ibv_alloc_td", || unsafe { inline::ibv_alloc_td(self.raw(), &mut attr) })
            .map_err(|error| self.quirks().explain_domain(error, "thread domains", false))?;
        // SAFETY: the thread domain is new, and this is its destructor.
        let handle =
            unsafe { self.own(raw, ("ibv_dealloc_td", inline::ibv_dealloc_td), self.clone()) };
        Ok(ThreadDomain { handle, claimed: AtomicBool::new(false) })
    }
}

/// What a parent domain keeps alive.
pub(super) struct Parts {
    pub(super) plain: Arc<PdCore>,
    pub(super) thread_domain: Option<ThreadDomain>,
    pub(super) callbacks: Option<Arc<Callbacks>>,
}

/// A protection domain with a [`ThreadDomain`], an [`Allocator`] for its queues' memory, or both.
///
/// It goes wherever a [`Pd`] goes, and shares its keys with the domain that it is over: buffers
/// and regions of either work with queues of the other.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, .. } = rig("mlx5");
/// let pd = ParentDomain::builder(&ctx.alloc_pd()?).thread_domain(ctx.alloc_td()?).build()?;
/// let cq = ctx.create_cq(CqOptions::new(512).single_threaded())?;
/// let worker = Worker::new(&pd, cq)?; // takes no lock to post or to poll
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_alloc_parent_domain")]
#[derive(Clone, Debug)]
pub struct ParentDomain(Pd);

impl ParentDomain {
    /// Starts a parent domain over `pd`. Over another parent domain, it takes that one's keys and
    /// neither its thread domain nor its allocator.
    pub fn builder(pd: &(impl ProtectionDomain + ?Sized)) -> ParentDomainBuilder {
        let plain = Arc::clone(pd.as_pd().core().plain());
        ParentDomainBuilder { plain, thread_domain: None, allocator: None }
    }

    /// The `struct ibv_pd *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.as_raw()
    }

    /// As [`Pd::close`].
    ///
    /// # Errors
    /// `Busy` while a clone or a child is alive; the last of them then frees it.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

impl Pd {
    /// This domain if it has a thread domain, or else one with its allocator and a new one. Where the
    /// machine [has none](crate::quirks::Quirks::may_lack_thread_domains), it is this domain too.
    pub(crate) fn with_thread_domain(&self) -> Result<Self> {
        if self.core().has_thread_domain() {
            return Ok(self.clone());
        }
        let may_lack = self.context().quirks().may_lack_thread_domains;
        let thread_domain = match self.context().alloc_td() {
            Err(error) if may_lack && error.kind() == ErrorKind::Unsupported => {
                return Ok(self.clone());
            }
            other => other?,
        };
        let mut builder = ParentDomain::builder(self).thread_domain(thread_domain);
        if let Some(callbacks) = self.core().parts().and_then(|parts| parts.callbacks.as_ref()) {
            builder = builder.allocator(callbacks.share());
        }
        builder.build().map(|domain| domain.0)
    }
}

impl ProtectionDomain for ParentDomain {
    fn as_pd(&self) -> &Pd {
        &self.0
    }
}

/// The options of a [`ParentDomain`].
#[doc(alias = "ibv_parent_domain_init_attr")]
#[must_use]
pub struct ParentDomainBuilder {
    plain: Arc<PdCore>,
    thread_domain: Option<ThreadDomain>,
    allocator: Option<Box<dyn Allocator>>,
}

impl ParentDomainBuilder {
    /// Drops the locks of the domain's queues. One [`Worker`](crate::Worker) at a time can then
    /// use the domain; queues outside a `Worker` need an `unsafe` constructor.
    pub fn thread_domain(mut self, thread_domain: ThreadDomain) -> Self {
        self.thread_domain = Some(thread_domain);
        self
    }

    /// Has `allocator` supply the rings and doorbell records of the domain's QPs and SRQs, and of
    /// CQs made with [`CqOptions::parent_domain`](crate::CqOptions::parent_domain).
    pub fn allocator(mut self, allocator: impl Allocator) -> Self {
        self.allocator = Some(Box::new(allocator));
        self
    }

    /// Allocates the parent domain.
    ///
    /// # Errors
    /// `Unsupported` if the provider has no parent domains, or none with allocators. `WrongDomain` if
    /// the thread domain is another context's.
    pub fn build(self) -> Result<ParentDomain> {
        let Self { plain, thread_domain, allocator } = self;
        let (context, keys) = (plain.context().clone(), plain.keys);
        let quirks = context.quirks();
        let mut attr = sys::ibv_parent_domain_init_attr { pd: plain.raw(), ..Default::default() };
        if let Some(thread_domain) = &thread_domain {
            context.require_same(thread_domain.handle.parents(), "thread domain")?;
            attr.td = thread_domain.handle.raw();
        }
        let callbacks = allocator.map(|allocator| Callbacks::install(allocator, &mut attr));
        let free = context.verbs().ibv_dealloc_pd.named()?;
        let raw = context
            // SAFETY: all that `attr` points to is live, and goes into the new domain's parents.
            .pointer("ibv_alloc_parent_domain", || unsafe {
                inline::ibv_alloc_parent_domain(context.raw(), &mut attr)
            })
            .map_err(|error| match callbacks {
                Some(_) => quirks.explain_domain(error, "parent domains with allocators", true),
                None => quirks.explain_domain(error, "parent domains", false),
            })?;
        let parent = Some(Parts { plain, thread_domain, callbacks });
        // SAFETY: the domain is new, and parent domains are freed as plain ones are.
        let handle =
            unsafe { context.own(raw, free, Parents { context: context.clone(), parent }) };
        Ok(ParentDomain(Pd::new(PdCore { handle, keys })))
    }
}

impl fmt::Debug for ParentDomainBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParentDomainBuilder")
            .field("thread_domain", &self.thread_domain)
            .field("allocator", &self.allocator.is_some())
            .finish_non_exhaustive()
    }
}

/// A `Worker`'s sole use of its domain's thread domain, if that has one. The queues of a thread
/// domain share an unlocked doorbell register, so excluding threads queue by queue is not enough.
pub(crate) struct ThreadClaim(Arc<PdCore>);

impl ThreadClaim {
    pub(crate) fn take(pd: &Arc<PdCore>) -> Result<Self> {
        if Self::flag(pd).is_some_and(|claimed| claimed.swap(true, Ordering::Acquire)) {
            let error =
                pd.context().error(ErrorKind::Busy, "another Worker has this thread domain");
            return Err(error.with_remedy("give each Worker a parent domain of its own"));
        }
        Ok(Self(Arc::clone(pd)))
    }

    fn flag(pd: &PdCore) -> Option<&AtomicBool> {
        Some(&pd.parts()?.thread_domain.as_ref()?.claimed)
    }
}

impl Drop for ThreadClaim {
    fn drop(&mut self) {
        if let Some(claimed) = Self::flag(&self.0) {
            claimed.store(false, Ordering::Release);
        }
    }
}
