//! Creating a completion queue.

use std::ffi::c_int;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::channel::Membership;
use super::classic_poll::ClassicPoll;
use super::orphans::Orphans;
use super::{CompChannel, Cq, CqCore, Parents, poll};
use crate::device::{Context, Gid};
use crate::domain::{Pd, ProtectionDomain};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::sys::{self, inline};

/// The options of a completion queue. A plain number of entries converts into them.
///
/// By default the queue is extended where the provider has that, and has a channel of its own
/// where the device has events, so that a wait can sleep.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, .. } = rig("mlx5");
/// let stamped = ctx.create_cq(CqOptions::new(1024).timestamps())?;
/// // For a thread that only ever spins, and has the queue to itself.
/// let polled = ctx.create_cq(CqOptions::new(1024).no_channel().single_threaded())?;
/// assert!(stamped.channel().is_some() && polled.channel().is_none());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_cq_init_attr_ex")]
#[derive(Clone, Debug)]
#[must_use]
pub struct CqOptions {
    entries: u32,
    channel: Events,
    comp_vector: u32,
    classic: bool,
    timestamps: bool,
    wall_clock: bool,
    single_threaded: bool,
    domain: Option<Pd>,
}

#[derive(Clone, Debug)]
enum Events {
    Own,
    Given(CompChannel),
    None,
}

impl From<u32> for CqOptions {
    fn from(entries: u32) -> Self {
        Self::new(entries)
    }
}

impl CqOptions {
    /// A queue of at least `entries` completions.
    pub fn new(entries: u32) -> Self {
        Self {
            entries,
            channel: Events::Own,
            comp_vector: 0,
            classic: false,
            timestamps: false,
            wall_clock: false,
            single_threaded: false,
            domain: None,
        }
    }

    /// Sends its events to `channel`, which other queues may share.
    pub fn channel(self, channel: &CompChannel) -> Self {
        Self { channel: Events::Given(channel.clone()), ..self }
    }

    /// Gives it no channel. That saves a file descriptor, and on EFA a doorbell for each poll.
    pub fn no_channel(self) -> Self {
        Self { channel: Events::None, ..self }
    }

    /// Chooses its interrupt, below [`Context::comp_vectors`].
    pub fn comp_vector(self, comp_vector: u32) -> Self {
        Self { comp_vector, ..self }
    }

    /// Creates it with `ibv_create_cq`, which has none of the options below.
    pub fn classic(self) -> Self {
        Self { classic: true, ..self }
    }

    /// Stamps completions with the [device's clock](Context::read_clock).
    #[doc(alias = "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP")]
    pub fn timestamps(self) -> Self {
        Self { timestamps: true, ..self }
    }

    /// Stamps completions with the time of day. On mlx5 that needs rdma-core 65.
    #[doc(alias = "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK")]
    pub fn wall_clock(self) -> Self {
        Self { wall_clock: true, ..self }
    }

    /// Drops its lock. A [`Worker`](crate::Worker) can use such a queue; QPs outside one need an
    /// `unsafe` constructor.
    #[doc(alias = "IBV_CREATE_CQ_ATTR_SINGLE_THREADED")]
    pub fn single_threaded(self) -> Self {
        Self { single_threaded: true, ..self }
    }

    /// Takes its memory from a [`ParentDomain`](crate::ParentDomain)'s allocator. If that has a
    /// thread domain, the queue counts as [single-threaded](Self::single_threaded).
    pub fn parent_domain(self, domain: &(impl ProtectionDomain + ?Sized)) -> Self {
        Self { domain: Some(domain.as_pd().clone()), ..self }
    }

    fn needs_extended(&self) -> bool {
        self.timestamps || self.wall_clock || self.single_threaded || self.domain.is_some()
    }

    fn check(&self, context: &Context, extended: bool) -> Result<()> {
        let refuse = |kind, cause| Err(context.error(kind, cause));
        context.require_within("the CQ's size", self.entries, 1, context.attr().max_cqe)?;
        let last_vector = context.comp_vectors().saturating_sub(1);
        context.require_within("the completion vector", self.comp_vector, 0, last_vector)?;
        if extended && self.classic {
            return refuse(ErrorKind::InvalidInput, "a provider's own CQ cannot be classic");
        }
        if !extended && self.needs_extended() {
            let cause = "a classic CQ has no timestamps, lock-free mode or parent domain";
            return refuse(ErrorKind::InvalidInput, cause);
        }
        if (self.timestamps || self.wall_clock) && context.attr().timestamp_mask == 0 {
            return refuse(ErrorKind::Unsupported, "the device has no completion timestamps");
        }
        if self.wall_clock && context.quirks().wall_clock_is_broken {
            let cause = "libmlx5 before rdma-core 65 loses completions of a CQ with a wall clock";
            let error = context.error(ErrorKind::Unsupported, cause);
            return Err(error.with_remedy("use `timestamps`"));
        }
        if let Events::Given(channel) = &self.channel {
            context.require_same(channel.context(), "completion channel")?;
        }
        if let Some(domain) = &self.domain {
            context.require_same(domain.context(), "parent domain")?;
            if !domain.core().is_parent() {
                return refuse(
                    ErrorKind::InvalidInput,
                    "a CQ takes a parent domain, not a plain one",
                );
            }
        }
        Ok(())
    }

    fn to_c(
        &self,
        id: ObjectId,
        fields: u32,
        channel: Option<&CompChannel>,
    ) -> sys::ibv_cq_init_attr_ex {
        let when = |wanted: bool, bit: u32| if wanted { bit } else { 0 };
        let wc_flags = fields
            | when(self.timestamps, sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
            | when(self.wall_clock, sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
        sys::ibv_cq_init_attr_ex {
            cqe: self.entries,
            cq_context: id.as_context(),
            channel: channel.map_or(std::ptr::null_mut(), CompChannel::raw),
            comp_vector: self.comp_vector,
            wc_flags: wc_flags.into(),
            comp_mask: when(self.single_threaded, sys::IBV_CQ_INIT_ATTR_MASK_FLAGS)
                | when(self.domain.is_some(), sys::IBV_CQ_INIT_ATTR_MASK_PD),
            flags: when(self.single_threaded, sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED),
            parent_domain: self.domain.as_ref().map_or(std::ptr::null_mut(), |pd| pd.core().raw()),
        }
    }
}

impl fmt::Display for CqOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} entries", self.entries)?;
        let options = [
            (self.classic, "classic"),
            (matches!(self.channel, Events::Given(_)), "on a given channel"),
            (self.timestamps, "timestamps"),
            (self.wall_clock, "wall clock"),
            (self.single_threaded, "single-threaded"),
            (self.domain.is_some(), "on a parent domain"),
        ];
        options.iter().filter(|(set, _)| *set).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}

/// What a provider crate adds to a queue.
#[derive(Clone, Default)]
pub struct CqVendor {
    /// The creation gives an `ibv_cq` only, not an `ibv_cq_ex`.
    pub classic: bool,
    /// Bytes in an entry, if the creation chooses that.
    pub entry_size: Option<u32>,
    /// Why the library must not poll this queue.
    pub refusal: Option<&'static str>,
    /// Reads the vendor's fields of the current completion, which is a receive or has no request.
    pub read_extra: Option<unsafe fn(*mut sys::ibv_cq_ex) -> CqExtra>,
    /// Peers can put entries in it that belong to no request.
    pub unsolicited: bool,
    /// The number by which its completions name senders that have this address handle.
    pub address_number: Option<fn(&crate::Ah) -> Option<u16>>,
    /// Makes what a `Worker` on this queue posts and polls with, in place of the library.
    pub data_path: Option<crate::worker::OpenDataPath>,
    /// Dropped once the queue is destroyed.
    pub keep: Option<Arc<dyn Send + Sync>>,
}

impl fmt::Debug for CqVendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CqVendor").field("refusal", &self.refusal).finish_non_exhaustive()
    }
}

/// The vendor's fields of a receive completion.
#[derive(Clone, Copy, Debug, Default)]
pub struct CqExtra {
    /// The sender's GID, if the completion has it.
    pub sgid: Option<Gid>,
    /// The completion belongs to no request.
    pub unsolicited: bool,
}

impl Context {
    /// Creates a completion queue, from a number of entries or from [`CqOptions`].
    ///
    /// # Errors
    /// `InvalidInput` if the size or the completion vector is beyond the device's limits, or the options
    /// contradict each other. `Unsupported` for an option that the device lacks. `WrongDomain` if the
    /// channel or the parent domain is another context's.
    #[doc(alias = "ibv_create_cq", alias = "ibv_create_cq_ex")]
    pub fn create_cq(&self, options: impl Into<CqOptions>) -> Result<Cq> {
        let options = options.into();
        if !options.classic {
            let vendor = CqVendor::default();
            // SAFETY: this is the context's own function, given the attributes as they are.
            let extended = unsafe {
                create_cq_with(self, &options, "ibv_create_cq_ex", vendor, |attr| {
                    inline::ibv_create_cq_ex(self.raw(), attr).cast()
                })
            };
            match extended {
                Err(error)
                    if error.kind() == ErrorKind::Unsupported && !options.needs_extended() => {}
                other => return other,
            }
        }
        let create = self.verbs().ibv_create_cq.get()?;
        let vendor = CqVendor { classic: true, ..CqVendor::default() };
        // SAFETY: as above.
        unsafe {
            create_cq_with(self, &options, "ibv_create_cq", vendor, |attr| {
                let (entries, vector) = (attr.cqe as c_int, attr.comp_vector as c_int);
                create(self.raw(), entries, attr.cq_context, attr.channel, vector)
            })
        }
    }
}

/// Creates a queue with a vendor's function, which may be called a second time without a channel.
///
/// # Errors
/// Those of [`Context::create_cq`].
///
/// # Safety
/// `create` returns null or a new queue of `context`, for `ibv_destroy_cq`, with the attributes
/// that it is given. `vendor` describes that queue truly.
pub unsafe fn create_cq_with(
    context: &Context,
    options: &CqOptions,
    verb: &'static str,
    vendor: CqVendor,
    mut create: impl FnMut(&mut sys::ibv_cq_init_attr_ex) -> *mut sys::ibv_cq,
) -> Result<Cq> {
    let extended = !vendor.classic;
    options.check(context, extended)?;
    let destroy = context.verbs().ibv_destroy_cq.named()?;
    let id = ObjectId::next();
    let quirks = context.quirks();
    let fields = sys::IBV_WC_STANDARD_FLAGS & !quirks.refused_wc_fields(options.timestamps);
    let mut attempt = |channel: Option<CompChannel>| {
        let mut attr = options.to_c(id, fields, channel.as_ref());
        context.pointer(verb, || create(&mut attr)).map(|raw| (raw, channel))
    };
    let (raw, channel) = match &options.channel {
        Events::Given(channel) => attempt(Some(channel.clone())),
        Events::Own if quirks.has_data_path => {
            match context.create_comp_channel().and_then(|channel| attempt(Some(channel))) {
                // Early EFA devices have no events.
                Err(error) if error.kind() == ErrorKind::Unsupported => attempt(None),
                other => other,
            }
        }
        Events::Own | Events::None => attempt(None),
    }
    .map_err(|error| error.because(format_args!("asked for {options}")))?;

    let domain = options.domain.as_ref().map(|pd| Arc::clone(pd.core()));
    let lock_free =
        options.single_threaded || domain.as_ref().is_some_and(|d| d.has_thread_domain());
    let parents = Parents {
        context: context.clone(),
        channel: channel.map(Membership::new),
        domain,
        _vendor: vendor.keep.clone(),
    };
    // SAFETY: the caller's promise.
    let handle = unsafe { context.own(raw, destroy, parents) };
    let garbles_reads = quirks.garbles_reads(vendor.entry_size);
    let keeps_orphans = vendor.unsolicited && quirks.keeps_orphaned_completions;
    let orphans = keeps_orphans.then(Orphans::default);
    let pollable = vendor.refusal.is_none() && quirks.has_data_path;
    let has_source_lid = fields & sys::IBV_WC_EX_WITH_SLID != 0;
    // SAFETY: the context is live, and its table never changes.
    let poll_cq = unsafe { (*context.raw()).ops.poll_cq }.filter(|_| pollable);
    let poll_cq = poll_cq.unwrap_or(poll::refuse_poll);
    // Only the provider's own poll has timestamps.
    let polls_classically = extended && quirks.misreads_recv_opcodes && !options.timestamps;
    let classic_poll = polls_classically.then(|| ClassicPoll::new(raw.as_ptr(), poll_cq));
    let in_place = classic_poll.as_ref().map_or(raw.as_ptr().cast(), ClassicPoll::as_raw);
    // SAFETY: the queue is live, and is extended if the vendor says so.
    // Nothing can raise an event on it yet, so nothing else reads its user context.
    let (start_poll, next_poll) = unsafe {
        (*raw.as_ptr()).cq_context = id.as_context();
        if extended && !has_source_lid {
            poll::blank_source_lid(in_place);
        }
        poll::functions((pollable && extended).then(|| &*in_place), quirks, options.wall_clock)
    };
    Ok(Cq {
        raw: raw.as_ptr(),
        in_place,
        _classic_poll: classic_poll,
        poll_cq,
        start_poll,
        next_poll,
        restarts: quirks.next_poll_is_broken,
        gate: (lock_free || orphans.is_some()).then(Mutex::default),
        extended,
        most_entries: if quirks.is_proven { u32::MAX } else { options.entries },
        has_source_lid,
        timestamps: options.timestamps,
        wall_clock: options.wall_clock,
        vendor,
        core: Arc::new(CqCore {
            handle,
            id,
            lock_free,
            garbles_reads,
            used: false.into(),
            orphans,
        }),
    })
}

/// Withdraws the library's pollers from `cq`, as [`CqVendor::refusal`] does at creation.
pub fn refuse_polling(cq: &mut Cq, why: &'static str) {
    cq.vendor.refusal = Some(why);
    cq.poll_cq = poll::refuse_poll;
    (cq.start_poll, cq.next_poll) = poll::functions(None, cq.core.context().quirks(), false);
}
