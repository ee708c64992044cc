//! An open EFA device, and what it can do.

use std::fmt;
use std::ops::Deref;

use verbs_core::provider::{self, ContextExt};
use verbs_core::{Context, Device, Error, ErrorKind, Result};

use crate::sys::{self, Efadv};

bitflags::bitflags! {
    /// What an EFA device can do, as far as the loaded libefa knows: an older release hides the
    /// capabilities that came after it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct EfaFlags: u32 {
        /// RDMA read on SRD.
        const RDMA_READ = sys::EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
        /// A limit on the retries when a peer has no receive posted.
        const RNR_RETRY = sys::EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
        /// [Source GIDs](crate::EfaCqOptions::source_gids) in completions.
        const CQ_WITH_SGID = sys::EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID;
        /// RDMA write on SRD, from rdma-core 46.
        const RDMA_WRITE = sys::EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
        /// [Unsolicited writes](crate::Srd::unsolicited_writes), from rdma-core 52.
        const UNSOLICITED_WRITE_RECV = sys::EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
        /// A CQ's ring in a dma-buf, from rdma-core 59.
        const CQ_WITH_EXT_MEM_DMABUF = sys::EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF;
        /// Completion counters, from rdma-core 65.
        const COMP_CNTR = sys::EFADV_DEVICE_ATTR_CAPS_COMP_CNTR;
    }
}

provider::display_flags!(EfaFlags);

/// The limits and capabilities of an EFA device.
#[doc(alias = "efadv_device_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EfaCaps {
    /// The deepest send queue, of narrow entries.
    pub max_sq_wr: u32,
    /// The most SGEs in all the receives of a queue together.
    pub max_rq_wr: u32,
    /// SGEs in one send.
    pub max_sq_sge: u32,
    /// SGEs in one receive.
    pub max_rq_sge: u32,
    /// Bytes of inline data in a narrow send queue entry.
    pub inline_buf_size: u32,
    /// Bytes of inline data in a wide entry. It is `inline_buf_size` if the device has no wide
    /// entries, and before rdma-core 63.
    pub inline_buf_size_ex: u32,
    /// Bytes in one read or write.
    pub max_rdma_size: u32,
    /// What it can do.
    pub flags: EfaFlags,
}

impl fmt::Display for EfaCaps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sends of {} SGEs, ", self.max_sq_wr, self.max_sq_sge)?;
        write!(f, "{} receives of {} SGEs, ", self.max_rq_wr, self.max_rq_sge)?;
        write!(f, "{} bytes inline, ", self.inline_buf_size_ex)?;
        write!(f, "{} bytes of RDMA, capabilities {}", self.max_rdma_size, self.flags)
    }
}

/// An open EFA device. It dereferences to its [`Context`], and `try_from` makes one from any
/// context on such a device.
///
/// [`Srd`](crate::Srd) and [`EfaCq`](crate::EfaCq) also work on a plain `Context` of the device.
///
/// ```
/// # use verbs_doctest::*;
/// # plug("efa");
/// use rdma_verbs::efa::{EfaContext, EfaFlags};
///
/// let ctx = EfaContext::open_first()?;
/// if ctx.caps().flags.contains(EfaFlags::RDMA_READ) {
///     println!("{} reads up to {} bytes at once", ctx.name(), ctx.caps().max_rdma_size);
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct EfaContext {
    context: Context,
    caps: EfaCaps,
    pub(crate) efadv: &'static Efadv,
}

impl EfaContext {
    /// Whether `device` is an EFA. This loads no library.
    pub fn is_supported(device: &Device) -> bool {
        provider::is_efa(device)
    }

    /// Opens the device called `name`.
    ///
    /// # Errors
    /// `Unsupported` for another vendor's device, `NoLibrary` without libefa, and those of
    /// [`Context::open`].
    pub fn open(name: &str) -> Result<Self> {
        Context::open(name)?.try_into()
    }

    /// As [`Context::open_first`], among the EFA devices.
    ///
    /// # Errors
    /// `NoDevice` if there is none, `NoLibrary` without libefa, and those of [`Context::open_first`].
    pub fn open_first() -> Result<Self> {
        match provider::choose_device(&Device::list()?, Self::is_supported, Device::open)? {
            Some(chosen) => chosen.value.try_into(),
            None => Err(Error::new(ErrorKind::NoDevice, "there is no EFA device")),
        }
    }

    /// As [`Context::close`].
    ///
    /// # Errors
    /// `Busy` while a clone or a child is alive; the last of them then closes it.
    pub fn close(self) -> Result<()> {
        self.context.close()
    }

    /// Shares an open device, or says that `what` needs an EFA.
    pub(crate) fn for_use(context: &Context, what: &str) -> Result<Self> {
        let efadv = sys::efadv(context, what)?;
        let (query, mut raw) = (efadv.efadv_query_device.get()?, sys::efadv_device_attr::default());
        let inlen = sys::inlen(&raw);
        // SAFETY: the context is live, and `raw` is a local of that length.
        context.status("efadv_query_device", || unsafe {
            query(context.as_raw().cast(), &mut raw, inlen)
        })?;
        let caps = EfaCaps {
            max_sq_wr: raw.max_sq_wr,
            max_rq_wr: raw.max_rq_wr,
            max_sq_sge: raw.max_sq_sge.into(),
            max_rq_sge: raw.max_rq_sge.into(),
            inline_buf_size: raw.inline_buf_size.into(),
            inline_buf_size_ex: raw.inline_buf_size_ex.max(raw.inline_buf_size).into(),
            max_rdma_size: raw.max_rdma_size,
            flags: EfaFlags::from_bits_retain(raw.device_caps),
        };
        Ok(Self { context: context.clone(), caps, efadv })
    }

    /// The limits and capabilities that only libefa knows.
    #[doc(alias = "efadv_query_device")]
    pub fn caps(&self) -> &EfaCaps {
        &self.caps
    }

    /// Refuses `what` without `capability`. A release before `since` is to blame first, because it
    /// cannot tell whether the device has it.
    pub(crate) fn require(&self, capability: EfaFlags, what: &str, since: u32) -> Result<()> {
        if self.caps.flags.contains(capability) {
            return Ok(());
        }
        sys::require_release(self, what, since)?;
        let cause = format!("the device has no {what}: it lacks the capability {capability}");
        Err(self.error(ErrorKind::Unsupported, cause))
    }
}

impl Deref for EfaContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl AsRef<Context> for EfaContext {
    fn as_ref(&self) -> &Context {
        &self.context
    }
}

impl TryFrom<Context> for EfaContext {
    type Error = Error;

    fn try_from(context: Context) -> Result<Self> {
        Self::for_use(&context, "EfaContext")
    }
}

impl From<EfaContext> for Context {
    fn from(efa: EfaContext) -> Self {
        efa.context
    }
}

impl fmt::Debug for EfaContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EfaContext").field(&self.name()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::EfaFlags;

    #[test]
    fn capabilities_print_by_name_unknown_ones_in_hex_and_none_as_none() {
        assert_eq!(
            EfaFlags::from_bits_retain(0x17f).to_string(),
            "RDMA_READ | RNR_RETRY | CQ_WITH_SGID | RDMA_WRITE | UNSOLICITED_WRITE_RECV | \
             CQ_WITH_EXT_MEM_DMABUF | COMP_CNTR | 0x100"
        );
        assert_eq!(EfaFlags::empty().to_string(), "none");
    }
}
