//! The specs of queue pairs that libmlx5's own function creates.

mod vendor;

use verbs_core::provider::{display_flags, new_spec, with_vendor};
use verbs_core::{QpSpec, Transport};

use crate::sys;
use vendor::Vendor;

bitflags::bitflags! {
    /// How libmlx5 is to create a queue pair.
    ///
    /// A [`Worker`](verbs_core::Worker) takes only `DISABLE_SCATTER_TO_CQE` and
    /// `PACKET_BASED_CREDIT_MODE`. The raw tier takes all, and leaves unnamed bits to libmlx5.
    #[doc(alias = "mlx5dv_qp_create_flags")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct QpFlags: u32 {
        /// The device writes even small messages to their buffers. By default it puts them in the
        /// CQE, from where the CPU copies them, which it cannot do into a GPU's memory or an
        /// [indirect key](crate::KeyMaker).
        const DISABLE_SCATTER_TO_CQE = sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
        /// The results of small reads and atomics come in the CQE too, if they are signalled.
        const ALLOW_SCATTER_TO_CQE = sys::MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
        /// RC counts its credits in packets, not messages. Both ends must set it.
        const PACKET_BASED_CREDIT_MODE = sys::MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE;
        /// A signature error moves the queue pair to SQD. It needs a DEVX context.
        const SIG_PIPELINING = sys::MLX5DV_QP_CREATE_SIG_PIPELINING;
        /// Data is placed, and receives are consumed, out of order. Both ends must set it.
        const OOO_DP = sys::MLX5DV_QP_CREATE_OOO_DP;
    }
}

display_flags!(QpFlags);

/// The spec of an RC, UC or UD queue pair with [`QpFlags`].
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { mut worker, .. } = rig("mlx5");
/// use rdma_verbs::mlx5::{Mlx5QpSpec, QpFlags};
///
/// let qp = worker.create_qp(Mlx5QpSpec::rc().flags(QpFlags::DISABLE_SCATTER_TO_CQE))?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_create_qp", alias = "mlx5dv_qp_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Mlx5QpSpec {
    spec: QpSpec,
    vendor: Vendor,
}

impl Mlx5QpSpec {
    /// As [`Rc::new`](verbs_core::Rc::new).
    pub fn rc() -> Self {
        Self::of(Transport::Rc)
    }

    /// As [`Uc::new`](verbs_core::Uc::new).
    pub fn uc() -> Self {
        Self::of(Transport::Uc)
    }

    /// As [`Ud::new`](verbs_core::Ud::new).
    pub fn ud() -> Self {
        Self::of(Transport::Ud)
    }

    /// An RC queue pair that takes the WQEs which configure indirect keys.
    pub(crate) fn for_keys() -> Self {
        let send_ops = sys::MLX5DV_QP_EX_WITH_MR_LIST | sys::MLX5DV_QP_EX_WITH_RAW_WQE;
        Self { vendor: Vendor { send_ops, ..Vendor::default() }, ..Self::rc() }
    }

    fn of(transport: Transport) -> Self {
        Self { spec: new_spec(transport), vendor: Vendor::default() }
    }
}

/// The spec of a DC initiator: every operation of RC, to any [`Dct`], which each request names.
///
/// It only sends, one request after another whatever their targets. A failed request fails the
/// initiator, and so flushes the requests to other targets too. Its MTU must be its targets'.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { pd, mut worker, .. } = rig("mlx5");
/// use rdma_verbs::mlx5::{Dci, Dct};
///
/// // Each target:
/// let srq = worker.create_srq(&SrqOptions::new(64))?;
/// worker.recv(srq, pd.alloc_buf(64)?, 0)?;
/// let dct = worker.create_qp(Dct::new(0x5eed).srq(srq))?;
/// let targets = [worker.endpoint(dct)?];
///
/// // The initiator, once it has their endpoints:
/// let dci = worker.create_qp(Dci::new())?;
/// for target in &targets {
///     let peer = worker.add_peer(dci, target)?;
///     worker.post(dci, Op::send_inline(b"hello").to(peer), 0)?;
/// }
/// # for _ in 0..2 { next_done(&mut worker).result()?; }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "MLX5DV_DCTYPE_DCI")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Dci {
    spec: QpSpec,
    vendor: Vendor,
}

impl Dci {
    /// The defaults.
    pub fn new() -> Self {
        Self { spec: new_spec(Transport::Dci), vendor: Vendor::default() }
    }
}

impl Default for Dci {
    fn default() -> Self {
        Self::new()
    }
}

/// The spec of a DC target, which serves any number of [`Dci`]s and sends nothing.
///
/// It needs an SRQ, even if it is never sent a message. In the raw tier it has its number, and so
/// its endpoint, only after [`Qp::start`](verbs_core::Qp::start).
///
/// The example of [`Dci`] has one.
#[doc(alias = "MLX5DV_DCTYPE_DCT")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Dct {
    spec: QpSpec,
    vendor: Vendor,
}

impl Dct {
    /// A target that admits requests with this key. Its endpoint carries the key.
    pub fn new(access_key: u64) -> Self {
        let vendor = Vendor { access_key: Some(access_key), ..Vendor::default() };
        Self { spec: new_spec(Transport::Dct), vendor }
    }
}

macro_rules! vendor_specs {
    ($($name:ident),*) => {$(
        impl $name {
            /// Sets the creation flags. The default is none.
            pub fn flags(mut self, flags: QpFlags) -> Self {
                self.vendor.flags = flags;
                self
            }
        }

        impl From<$name> for QpSpec {
            fn from(spec: $name) -> Self {
                with_vendor(spec.spec, spec.vendor)
            }
        }

        verbs_core::__forward_spec!($name);
    )*};
}

vendor_specs!(Mlx5QpSpec, Dci, Dct);
