//! Completion queues with the device's own options.

use std::ffi::c_void;
use std::fmt;

use verbs_core::provider::{
    ContextExt, CqVendor, ErrorExt, OpenDataPath, create_cq_with, open_enum, refuse_polling,
    stamps_of,
};
use verbs_core::{CompletionQueue, Context, Cq, CqOptions, ErrorKind, Result};

use crate::{CqRing, Mlx5Caps, Mlx5Flags, sys};

const COMPRESSED: &str = "libmlx5 cannot expand compressed CQEs, so it must not poll this CQ; \
                          read its entries from `Mlx5Cq::ring`";
const HANDED_OVER: &str = "this CQ's ring was handed over by `Mlx5Cq::ring`, and libmlx5 no \
                           longer keeps track of it";

#[cfg(target_arch = "x86_64")]
const DIRECT_PATH: Option<OpenDataPath> = Some(crate::direct::open);
#[cfg(not(target_arch = "x86_64"))]
const DIRECT_PATH: Option<OpenDataPath> = None;

open_enum! {
    /// What a compressed completion keeps besides its length.
    #[doc(alias = "mlx5dv_cqe_comp_res_format")]
    pub struct Compression(u32) {
        HASH = sys::MLX5DV_CQE_RES_FORMAT_HASH => "hash",
        CHECKSUM = sys::MLX5DV_CQE_RES_FORMAT_CSUM => "checksum",
        CHECKSUM_STRIDE_INDEX = sys::MLX5DV_CQE_RES_FORMAT_CSUM_STRIDX => "checksum and stride index",
    }
}

/// The options of an [`Mlx5Cq`]. A number of entries, or [`CqOptions`], converts into them.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
///
/// let options = Mlx5CqOptions::new(CqOptions::new(1024).timestamps()).padded();
/// let cq = Mlx5Cq::new(&ctx, options)?;
/// assert_eq!(cq.cqe_size(), 128);
/// let worker = Worker::new(&pd, cq)?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_cq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Mlx5CqOptions {
    common: CqOptions,
    entries: Entries,
    direct: bool,
}

/// The form of a queue's entries. It prints as a tail of a list.
#[derive(Clone, Copy, Debug, Default)]
struct Entries {
    size: Option<u32>,
    padded: bool,
    compression: Option<Compression>,
}

impl Mlx5CqOptions {
    /// Plain 64-byte entries, on a number of entries or on [`CqOptions`], which have the channel,
    /// the parent domain, timestamps and the lock.
    pub fn new(common: impl Into<CqOptions>) -> Self {
        Self { common: common.into(), entries: Entries::default(), direct: false }
    }

    /// Bytes in an entry: 64, the default whatever `MLX5_CQE_SIZE` says, or 128. An entry carries a
    /// received message of up to half its size, which saves the device a write.
    pub fn cqe_size(mut self, bytes: u32) -> Self {
        self.entries.size = Some(bytes);
        self
    }

    /// Has the device always write all of a 128-byte entry, for CPUs whose cache line is that long.
    /// It makes 128 the default size.
    #[doc(alias = "MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD")]
    pub fn padded(mut self) -> Self {
        self.entries.padded = true;
        self
    }

    /// Lets the device pack bursts of receive completions. libmlx5 cannot unpack them, so polling
    /// and [`Worker`](verbs_core::Worker) refuse the queue: read its [ring](Mlx5Cq::ring).
    pub fn compression(mut self, format: Compression) -> Self {
        self.entries.compression = Some(format);
        self
    }

    /// Has a [`Worker`](verbs_core::Worker) on this queue write the rings and read the entries
    /// itself, in place of libmlx5, which takes far fewer instructions. Nothing else changes for its
    /// user. Outside a worker the queue is an ordinary one.
    ///
    /// **This path has run only on the simulator, never on a NIC.** It is for x86-64 only, and has
    /// neither compression nor a [wall clock](CqOptions::wall_clock). A worker whose domain has no
    /// thread domain allocates one, for a doorbell register of its own.
    pub fn direct(mut self) -> Self {
        self.direct = true;
        self
    }
}

impl From<u32> for Mlx5CqOptions {
    fn from(entries: u32) -> Self {
        Self::new(entries)
    }
}

impl From<CqOptions> for Mlx5CqOptions {
    fn from(common: CqOptions) -> Self {
        Self::new(common)
    }
}

impl fmt::Display for Mlx5CqOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direct = if self.direct { ", direct" } else { "" };
        write!(f, "{}, {}{direct}", self.common, self.entries)
    }
}

impl Entries {
    fn size(&self) -> u32 {
        self.size.unwrap_or(if self.padded { 128 } else { 64 })
    }

    /// libmlx5 answers all of these with a bare EINVAL.
    fn check(&self, caps: Mlx5Caps) -> Result<(), (ErrorKind, String)> {
        let invalid = |cause: &str| Err((ErrorKind::InvalidInput, cause.to_owned()));
        let unsupported = |cause: &str| Err((ErrorKind::Unsupported, cause.to_owned()));
        match self.size() {
            64 if self.padded => return invalid("only 128-byte CQEs can be padded"),
            64 | 128 => {}
            _ => return invalid("a CQE has 64 or 128 bytes"),
        }
        if self.padded && !caps.flags.contains(Mlx5Flags::CQE_128B_PAD) {
            return unsupported("the device does not pad CQEs");
        }
        let Some(format) = self.compression else { return Ok(()) };
        let formats = caps.compression.unwrap_or_default().formats;
        if !format.raw().is_power_of_two() || format.raw() > u8::MAX.into() {
            return invalid("a CQ takes exactly one compression format");
        }
        if formats.is_empty() {
            return unsupported("the device does not compress CQEs");
        }
        if !formats.contains(&format) {
            let names: Vec<_> = formats.iter().map(Compression::to_string).collect();
            return unsupported(&format!("the device compresses only to {}", names.join(" or ")));
        }
        if self.size() == 128 && !caps.flags.contains(Mlx5Flags::CQE_128B_COMP) {
            return unsupported("the device compresses only 64-byte CQEs");
        }
        Ok(())
    }

    fn to_c(self) -> sys::mlx5dv_cq_init_attr {
        let when = |wanted: bool, bit: u32| if wanted { bit } else { 0 };
        let mask = sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE
            | when(self.padded, sys::MLX5DV_CQ_INIT_ATTR_MASK_FLAGS)
            | when(self.compression.is_some(), sys::MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE);
        sys::mlx5dv_cq_init_attr {
            comp_mask: mask.into(),
            cqe_comp_res_format: self.compression.map_or(0, |format| format.raw() as u8),
            flags: when(self.padded, sys::MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD),
            cqe_size: self.size() as u16,
        }
    }
}

impl fmt::Display for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-byte CQEs", self.size())?;
        if self.padded {
            f.write_str(", padded")?;
        }
        self.compression.map_or(Ok(()), |format| write!(f, ", compressed to {format}"))
    }
}

/// A completion queue with mlx5's options. It goes wherever a [`Cq`] goes, and its verbs are those
/// of [`CompletionQueue`].
///
/// The handle inside is lent out only immutably, so it cannot be swapped for another:
///
/// ```compile_fail,E0596
/// use verbs_core::{CompletionQueue, Cq};
/// fn swap(ours: &mut verbs_mlx5::Mlx5Cq, other: &mut Cq) {
///     std::mem::swap(&mut *ours.as_cq(), other);
/// }
/// ```
///
/// ```compile_fail,E0308
/// fn swap(ours: &mut verbs_mlx5::Mlx5Cq, other: &mut verbs_core::Cq) {
///     std::mem::swap::<verbs_core::Cq>(ours, other);
/// }
/// ```
#[derive(Debug)]
pub struct Mlx5Cq {
    cq: Cq,
    entries: Entries,
}

impl Mlx5Cq {
    /// Creates a queue on an [`Mlx5Context`](crate::Mlx5Context), or on any context of an mlx5 device.
    ///
    /// # Errors
    /// `Unsupported`, with the reason, for another vendor's device and for what this one or the direct
    /// path cannot do. `InvalidInput` for a form of entry that no device has, and those of
    /// [`Context::create_cq`].
    #[doc(alias = "mlx5dv_create_cq")]
    pub fn new(context: &Context, options: impl Into<Mlx5CqOptions>) -> Result<Self> {
        let options = options.into();
        let entries = options.entries;
        let create = sys::functions_for(context.device())?.mlx5dv_create_cq.get()?;
        entries.check(Mlx5Caps::cached(context)?).map_err(|(kind, cause)| {
            context.error(kind, cause).because(format_args!("asked for {options}"))
        })?;

        let no_direct_path = |cause: &str| {
            let error = context.error(ErrorKind::Unsupported, format!("the direct path {cause}"));
            Err(error.because(format_args!("asked for {options}")))
        };
        if options.direct && DIRECT_PATH.is_none() {
            return no_direct_path("has memory barriers for x86-64 only");
        }
        if options.direct && entries.compression.is_some() {
            return no_direct_path("does not expand compressed CQEs");
        }
        let data_path = DIRECT_PATH.filter(|_| options.direct);
        let vendor =
            CqVendor { data_path, entry_size: Some(entries.size()), ..CqVendor::default() };
        // SAFETY: this is the creation of the context's own provider, given the attributes as they
        // are, and it makes an extended queue.
        let cq = unsafe {
            create_cq_with(context, &options.common, "mlx5dv_create_cq", vendor, |attr| {
                create(context.as_raw().cast(), attr, &mut entries.to_c()).cast()
            })
        }
        .map_err(|error| error.because(format_args!("with {entries}")))?;
        if options.direct && stamps_of(&cq).1 {
            return no_direct_path("has timestamps, but no wall clock");
        }
        let mut cq = Self { cq, entries };
        if entries.compression.is_some() {
            // This also stops libmlx5 from parsing the entries when it destroys a queue pair.
            cq.ring()?;
        }
        Ok(cq)
    }

    /// Bytes in an entry.
    pub fn cqe_size(&self) -> u32 {
        self.entries.size()
    }

    /// Whether the device always writes whole 128-byte entries.
    pub fn is_padded(&self) -> bool {
        self.entries.padded
    }

    /// The format of compressed entries, if it has them.
    pub fn compression(&self) -> Option<Compression> {
        self.entries.compression
    }

    /// Hands the ring over to you, for good: polling and [`Worker`](verbs_core::Worker) refuse the
    /// queue from now on.
    ///
    /// libmlx5 stops removing the entries of a queue pair that is reset or destroyed, and would
    /// take them for those of a later one.
    ///
    /// # Errors
    /// The kind of the errno, if libmlx5 refuses.
    #[doc(alias = "mlx5dv_init_obj")]
    pub fn ring(&mut self) -> Result<CqRing> {
        let compressed = self.entries.compression.is_some();
        refuse_polling(&mut self.cq, if compressed { COMPRESSED } else { HANDED_OVER });
        // SAFETY: the library's pollers have just been withdrawn.
        unsafe { CqRing::take(&self.cq) }
    }

    /// The `struct ibv_cq_ex *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.cq.as_raw()
    }

    /// As [`Cq::resize`].
    ///
    /// # Errors
    /// Those of that. A direct or a compressed queue, and one whose [ring](Self::ring) you have, is `Unsupported`.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.cq.resize(entries)
    }

    /// As [`Cq::close`].
    ///
    /// # Errors
    /// `Busy` while a QP uses it; the last of them then destroys it.
    pub fn close(self) -> Result<()> {
        self.cq.close()
    }
}

impl CompletionQueue for Mlx5Cq {
    #[inline]
    fn as_cq(&self) -> &Cq {
        &self.cq
    }

    fn into_cq(self: Box<Self>) -> Cq {
        self.cq
    }
}

impl fmt::Display for Mlx5Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.as_cq(), self.entries)
    }
}
