//! Completion queues with EFA's own fields.

use std::ffi::c_void;
use std::fmt;

use verbs_core::provider::{self, ContextExt, CqExtra, CqVendor, ErrorExt, OpenDataPath};
use verbs_core::raw::Poll;
use verbs_core::sys::{IBV_WC_RECV, IBV_WC_SUCCESS, ibv_cq_ex, ibv_gid};
use verbs_core::{CompletionQueue, Context, Cq, CqOptions, ErrorKind, Gid, Result};

use crate::{EfaContext, EfaFlags, sys};

/// The direct path of a CQ without source GIDs, and of one with them.
#[cfg(target_arch = "x86_64")]
const DIRECT_PATHS: Option<[OpenDataPath; 2]> =
    Some([crate::direct::open::<false>, crate::direct::open::<true>]);
#[cfg(not(target_arch = "x86_64"))]
const DIRECT_PATHS: Option<[OpenDataPath; 2]> = None;

/// The first generation of EFA, whose CQs are made of several sub-CQs.
const PART_WITH_SUB_CQS: u32 = 0xefa0;

/// A [`CompletionQueue`] that can name unknown senders, and tell unsolicited writes from receives.
///
/// In a [`Worker`](verbs_core::Worker), the first reaches [`Done::sender`](verbs_core::Done::sender)
/// and the second is [`Event::Unsolicited`](verbs_core::Event::Unsolicited). So a server can answer
/// a client that it has never heard of:
///
/// ```
/// # use verbs_doctest::*;
/// # plug("efa,efa");
/// # let (ctx, far) = (Context::open("efa_0")?, Context::open("efa_1")?);
/// use rdma_verbs::efa::{EfaCq, EfaCqOptions, Srd};
///
/// let (pd, cq) = (ctx.alloc_pd()?, EfaCq::new(&ctx, EfaCqOptions::new(512).source_gids())?);
/// let mut worker = Worker::new(&pd, cq)?;
/// let qp = worker.create_qp(Srd::new())?;
/// worker.recv(qp, pd.alloc_buf(4096)?, 0)?;
/// # let mut client = Worker::new(&far.alloc_pd()?, far.create_cq(16)?)?;
/// # let theirs = client.create_qp(Srd::new())?;
/// # client.connect(theirs, &worker.endpoint(qp)?)?;
/// # client.recv(theirs, client.pd().alloc_buf(8)?, 0)?;
/// # client.post(theirs, Op::send_inline(b"ping"), 0)?;
/// # next_done(&mut client).result()?;
/// if let Event::Done(request) = worker.wait(Duration::from_secs(5))?
///     && let Some(sender) = request.sender()
/// {
///     let client = worker.reply_to(&sender)?;
///     worker.post(qp, Op::send_inline(b"pong").to(client), 1)?;
/// }
/// # worker.flush();
/// # assert_eq!(next_done(&mut client).data(), b"pong");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
///
/// Its handle cannot be swapped for one that lacks these fields:
///
/// ```compile_fail,E0596
/// # use verbs_core::{CompletionQueue, Cq};
/// fn swap(efa: &mut verbs_efa::EfaCq, plain: &mut Cq) {
///     std::mem::swap(&mut *efa.as_cq(), plain);
/// }
/// ```
#[doc(alias = "efadv_cq")]
#[derive(Debug)]
pub struct EfaCq {
    cq: Cq,
    fields: Fields,
}

/// The fields that a queue was created with. libefa has no reader for the others.
#[derive(Clone, Copy, Debug, Default)]
struct Fields {
    source_gids: bool,
    unsolicited_writes: bool,
}

/// The options of an [`EfaCq`].
#[doc(alias = "efadv_cq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct EfaCqOptions {
    common: CqOptions,
    fields: Fields,
    direct: bool,
}

impl EfaCqOptions {
    /// Neither of EFA's fields, on a number of entries or on [`CqOptions`].
    pub fn new(common: impl Into<CqOptions>) -> Self {
        Self { common: common.into(), fields: Fields::default(), direct: false }
    }

    /// Gives the GID of each sender that the protection domain has no address handle for.
    #[doc(alias = "EFADV_WC_EX_WITH_SGID")]
    pub fn source_gids(mut self) -> Self {
        self.fields.source_gids = true;
        self
    }

    /// Marks the completions of [unsolicited writes](crate::Srd::unsolicited_writes).
    #[doc(alias = "EFADV_WC_EX_WITH_IS_UNSOLICITED")]
    pub fn unsolicited_writes(mut self) -> Self {
        self.fields.unsolicited_writes = true;
        self
    }

    /// Has a [`Worker`](verbs_core::Worker) on this queue write the rings and read the completions
    /// itself, in place of libefa, which takes fewer instructions. Nothing else changes for its user.
    /// Outside a worker the queue is an ordinary one.
    ///
    /// **This path has run only on the simulator, never on a NIC.** It needs x86-64, a later device
    /// than the first generation (part `0xefa0`), and rdma-core 60, or 59 for a queue with
    /// [no channel](CqOptions::no_channel). Elsewhere [`EfaCq::new`] fails with
    /// [`Unsupported`](ErrorKind::Unsupported), and says why.
    pub fn direct(mut self) -> Self {
        self.direct = true;
        self
    }
}

impl From<u32> for EfaCqOptions {
    fn from(entries: u32) -> Self {
        Self::new(entries)
    }
}

impl From<CqOptions> for EfaCqOptions {
    fn from(common: CqOptions) -> Self {
        Self::new(common)
    }
}

impl EfaCq {
    /// Creates a queue, from a number of entries, from [`CqOptions`] or from [`EfaCqOptions`].
    ///
    /// # Errors
    /// `Unsupported`, with the reason, for another vendor's device and for an option that this device or
    /// this release of libefa lacks. Otherwise those of [`Context::create_cq`].
    #[doc(alias = "efadv_create_cq")]
    pub fn new(context: &Context, options: impl Into<EfaCqOptions>) -> Result<Self> {
        let EfaCqOptions { common, fields, direct } = options.into();
        let efa = EfaContext::for_use(context, "EfaCq")?;
        let create = efa.efadv.efadv_create_cq.get()?;
        efa.efadv.efadv_cq_from_ibv_cq_ex.get()?;
        let mut own = sys::efadv_cq_init_attr::default();
        if fields.source_gids {
            efa.require(EfaFlags::CQ_WITH_SGID, "source GIDs", 43)?;
            own.wc_flags |= u64::from(sys::EFADV_WC_EX_WITH_SGID);
        }
        if fields.unsolicited_writes {
            efa.require(EfaFlags::UNSOLICITED_WRITE_RECV, "unsolicited writes", 52)?;
            own.wc_flags |= u64::from(sys::EFADV_WC_EX_WITH_IS_UNSOLICITED);
        }
        let vendor = CqVendor {
            data_path: direct.then(|| direct_path(&efa, fields)).transpose()?,
            read_extra: fields.reader(),
            address_number: Some(|ah| crate::query::address_number(ah).ok()),
            unsolicited: fields.unsolicited_writes,
            ..CqVendor::default()
        };
        let inlen = sys::inlen(&own);
        // SAFETY: the function makes an extended queue of this context from the attributes as they
        // are, with the fields that `vendor` reads. `own` is a local of that length.
        let cq = unsafe {
            provider::create_cq_with(&efa, &common, "efadv_create_cq", vendor, |attr| {
                create(efa.as_raw().cast(), attr, &mut own, inlen).cast()
            })
        }?;
        if direct && cq.channel().is_some() && efa.cq_ring(&cq)?.doorbell.is_none() {
            let cause =
                "the direct path cannot arm this CQ, since libefa does not name its doorbell";
            let remedy = "it needs rdma-core 60 or later, or a CQ with `no_channel`";
            return Err(efa.error(ErrorKind::Unsupported, cause).with_remedy(remedy));
        }
        Ok(Self { cq, fields })
    }

    /// The GID of the sender, if `poll` stands at a message from one that the protection domain has no
    /// address handle for.
    ///
    /// # Errors
    /// `InvalidState` if the queue was made without [`source_gids`](EfaCqOptions::source_gids), and
    /// `InvalidInput` if `poll` is another queue's.
    #[doc(alias = "efadv_wc_read_sgid")]
    #[inline]
    pub fn source_gid(&self, poll: &Poll<'_>) -> Result<Option<Gid>> {
        let raw = self.polled(poll, self.fields.source_gids, "source_gids")?;
        // SAFETY: the poll is at a completion of this queue, which has the field.
        Ok(unsafe { read::<true, false>(raw) }.sgid)
    }

    /// Whether `poll` stands at an unsolicited write, whose `wr_id` means nothing.
    ///
    /// # Errors
    /// `InvalidState` if the queue was made without
    /// [`unsolicited_writes`](EfaCqOptions::unsolicited_writes), and `InvalidInput` if `poll` is another
    /// queue's.
    #[doc(alias = "efadv_wc_is_unsolicited")]
    #[inline]
    pub fn is_unsolicited(&self, poll: &Poll<'_>) -> Result<bool> {
        let raw = self.polled(poll, self.fields.unsolicited_writes, "unsolicited_writes")?;
        // SAFETY: the poll is at a completion of this queue, which has the field.
        Ok(unsafe { read::<false, true>(raw) }.unsolicited)
    }

    /// The `struct ibv_cq_ex *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.cq.as_raw()
    }

    /// As [`Cq::close`].
    ///
    /// # Errors
    /// `Busy` while a QP uses it; the last of them then destroys it.
    pub fn close(self) -> Result<()> {
        self.cq.close()
    }

    #[inline]
    fn polled(&self, poll: &Poll<'_>, has_field: bool, option: &str) -> Result<*mut ibv_cq_ex> {
        if poll.as_raw() != self.as_raw() {
            let cause = "the poll is of another completion queue";
            return Err(self.context().error(ErrorKind::InvalidInput, cause));
        }
        if !has_field {
            let error = self.context().error(ErrorKind::InvalidState, "the CQ lacks this field");
            return Err(error.with_remedy(format!("create it with `{option}`")));
        }
        Ok(self.as_raw().cast())
    }
}

/// What opens the direct path, or why this machine, release or device cannot have it.
fn direct_path(efa: &EfaContext, fields: Fields) -> Result<OpenDataPath> {
    let refusal = |cause| efa.error(ErrorKind::Unsupported, format!("the direct path {cause}"));
    let paths = DIRECT_PATHS.ok_or_else(|| refusal("has memory barriers for x86-64 only"))?;
    let queries = efa.efadv.efadv_query_cq.get().and(efa.efadv.efadv_query_qp_wqs.get());
    queries.map_err(|error| error.because("the direct path cannot find the rings"))?;
    if efa.attr().vendor_part_id == PART_WITH_SUB_CQS {
        return Err(refusal(
            "cannot read part 0xefa0's CQs: libefa names only one of their sub-CQs",
        ));
    }
    Ok(paths[usize::from(fields.source_gids)])
}

impl CompletionQueue for EfaCq {
    #[inline]
    fn as_cq(&self) -> &Cq {
        &self.cq
    }

    fn into_cq(self: Box<Self>) -> Cq {
        self.cq
    }
}

impl fmt::Display for EfaCq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.cq, self.fields)
    }
}

impl fmt::Display for EfaCqOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direct = if self.direct { ", direct" } else { "" };
        write!(f, "{}{}{direct}", self.common, self.fields)
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source_gids, unsolicited_writes } = *self;
        f.write_str(if source_gids { ", source GIDs" } else { "" })?;
        f.write_str(if unsolicited_writes { ", unsolicited writes" } else { "" })
    }
}

impl Fields {
    fn reader(self) -> Option<unsafe fn(*mut ibv_cq_ex) -> CqExtra> {
        match (self.source_gids, self.unsolicited_writes) {
            (false, false) => None,
            (true, false) => Some(read::<true, false>),
            (false, true) => Some(read::<false, true>),
            (true, true) => Some(read::<true, true>),
        }
    }
}

/// libefa's part of a queue. It is shorter than its type before rdma-core 52, so no reference to
/// the whole may be made.
///
/// # Safety
/// `cq` is a live queue of an EFA device.
#[inline]
unsafe fn vendor_part(cq: *mut ibv_cq_ex) -> Option<*mut sys::efadv_cq> {
    let convert = sys::loaded()?.efadv_cq_from_ibv_cq_ex.get().ok()?;
    // SAFETY: the caller's promise. libefa makes every queue an extended one.
    Some(unsafe { convert(cq) })
}

/// Whether `cq` was made to mark unsolicited writes.
///
/// # Safety
/// `cq` is a live queue of a device with [`EfaFlags::UNSOLICITED_WRITE_RECV`].
pub(crate) unsafe fn marks_unsolicited(cq: *mut ibv_cq_ex) -> bool {
    // SAFETY: a libefa that reports the capability has the field, and leaves it null unless asked.
    unsafe { vendor_part(cq).is_some_and(|own| { (*own).wc_is_unsolicited }.is_some()) }
}

/// # Safety
/// `cq` is an EFA queue with the fields that are asked for here, and its poll is at a completion.
#[inline]
unsafe fn read<const SGID: bool, const UNSOLICITED: bool>(cq: *mut ibv_cq_ex) -> CqExtra {
    let mut extra = CqExtra::default();
    // SAFETY: the caller's promise.
    unsafe {
        let Some(own) = vendor_part(cq) else { return extra };
        if UNSOLICITED {
            extra.unsolicited = (*own).wc_is_unsolicited.is_some_and(|read| read(own));
        }
        // libefa would take the bytes of any other kind of completion for a GID too.
        if SGID
            && (*cq).status == IBV_WC_SUCCESS
            && (*cq).read_opcode.is_some_and(|read| read(cq) == IBV_WC_RECV)
        {
            let mut gid = ibv_gid::default();
            let unknown = (*own).wc_read_sgid.is_some_and(|read| read(own, &mut gid) == 0);
            extra.sgid = unknown.then(|| Gid::from(gid.raw));
        }
    }
    extra
}
