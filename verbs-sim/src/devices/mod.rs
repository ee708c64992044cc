//! One module for each kind of NIC, and what the rest of the simulator asks of one.
//!
//! A device module knows its vendor's formats and nothing else. [`Driver`] is the vendor's part of
//! each command. The ring traits turn descriptors into [`SendWork`] and [`RecvWork`], and a
//! [`Completion`] into an entry. Handles, keys, states, retries and faults are common to all.

mod efa;
mod hbl;
mod mlx5;

use std::ops::Range;

use crate::abi::verbs::ib_uverbs_odp_caps;
use crate::nic::Core;
use crate::nic::locked::Locked;
use crate::nic::port::{Address, Layer};
use crate::nic::qp::{Capacity, Qp, QpAttr, Service};
use crate::sys::Reply;
use crate::transport::{Completion, Op, RecvWork, SendWork};
use crate::uverbs::Call;
use crate::{Builder, Error, Model, Trace};

/// Makes the driver that `options` asks for, and describes its device.
pub(crate) fn create(options: &Builder) -> Result<(Box<dyn Driver>, Spec), Error> {
    match options.model {
        Model::Mlx5 => mlx5::create(options),
        Model::Efa => efa::create(options),
        Model::Hbl => hbl::create(options),
    }
}

/// Finds the profile that `options` names. The first is the default.
pub(crate) fn choose_profile<T: Copy>(
    options: &Builder,
    profiles: &[(&str, T)],
) -> Result<T, Error> {
    let wanted = options.profile.as_deref().unwrap_or(profiles[0].0);
    profiles.iter().find(|(name, _)| *name == wanted).map(|(_, profile)| *profile).ok_or_else(
        || {
            let names = profiles.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            Error::Options(format!("{} has no profile `{wanted}`; it has {names}", options.model))
        },
    )
}

/// A device's identity and limits. The limits are both reported and enforced.
#[derive(Clone, Default)]
pub(crate) struct Spec {
    pub name_prefix: &'static str,
    pub kernel_driver: &'static str,
    /// The `rdma_driver_id` that every command must carry.
    pub driver_id: u32,
    pub companion: Option<Companion>,
    pub node_type: u32,
    pub pci_vendor: u32,
    pub pci_device: u32,
    pub vendor_id: u32,
    pub firmware: u64,
    pub cap_flags: u64,
    pub layer: Layer,
    /// The number of ports, if it cannot be chosen.
    pub ports: Option<u8>,
    /// Whether a path may have hbl's extra MTU, code 6.
    pub mtu_8192: bool,
    /// The port's active width and speed, as `ibv_port_attr` codes them.
    pub width_and_speed: (u8, u32),
    /// The effective speed in Mb/s, if the kernel can tell it.
    pub port_speed: Option<u64>,
    pub comp_vectors: u32,
    /// The rate of the completion clock; 0 without timestamps.
    pub clock_khz: u64,
    pub max_message: u32,
    pub max_mr_size: u64,
    pub max_pd: u32,
    pub max_mr: u32,
    pub max_ah: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_rd_atomic: u8,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub atomics: bool,
    /// What on-demand paging covers.
    pub odp: ib_uverbs_odp_caps,
    /// Whether the connection manager serves the device.
    pub has_cm: bool,
    /// The bits that a memory key may use.
    pub key_mask: u32,
    /// The `ibv_access_flags` that a region may have.
    pub access_flags: u32,
    pub qp_numbers: Range<u32>,
    /// Whether a new QP takes the lowest free number, instead of one not used before.
    pub reuses_qp_numbers: bool,
    /// Whether destroying a QP flushes its requests, instead of dropping them.
    pub flushes_at_destroy: bool,
    /// The `ibv_qp_attr_mask` bits for which a modify, and a query, is `EOPNOTSUPP`.
    pub unmodifiable: u32,
    pub unqueryable: u32,
}

/// A second device file, which a provider library or the program opens. It is `/dev/null`.
#[derive(Clone, Copy)]
pub(crate) struct Companion {
    /// The start of the library's file name.
    pub library: &'static str,
    /// The path, less the device's index.
    pub path: &'static str,
}

/// The common part of a request for a CQ.
pub(crate) struct NewCq {
    pub handle: u32,
    /// The depth asked for, which the driver replaces with the one to report.
    pub entries: u32,
    pub ignore_overrun: bool,
}

/// The common part of a request for a QP.
pub(crate) struct NewQp {
    pub handle: u32,
    pub number: u32,
    /// An `ibv_qp_type`.
    pub qp_type: u32,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub has_srq: bool,
    pub signal_all: bool,
    /// `ibv_qp_create_flags`.
    pub flags: u32,
    /// The sizes asked for, which the driver replaces with the ones to report.
    pub capacity: Capacity,
}

/// The vendor's half of the kernel driver. Each method reads and answers the vendor's data in
/// `call`. If a command fails, the objects that it added are destroyed again.
pub(crate) trait Driver: Send {
    fn get_context(&mut self, core: &mut Core, call: &Call) -> Reply;

    fn query_device(&mut self, _core: &mut Core, _call: &Call) -> Reply {
        Ok(())
    }

    fn alloc_pd(&mut self, _core: &mut Core, _call: &Call, _handle: u32) -> Reply {
        Ok(())
    }

    fn register_dmabuf(&mut self, _call: &Call) -> Reply {
        Ok(())
    }

    fn create_ah(
        &mut self,
        _core: &mut Core,
        _call: &Call,
        _handle: u32,
        _pd: u32,
        _to: &Address,
    ) -> Reply {
        Err(libc::EOPNOTSUPP)
    }

    fn create_cq(&mut self, core: &mut Core, call: &Call, cq: &mut NewCq)
    -> Reply<Box<dyn CqRing>>;

    fn create_srq(
        &mut self,
        _core: &mut Core,
        _call: &Call,
        _handle: u32,
        _max_wr: u32,
        _max_sge: u32,
    ) -> Reply<Box<dyn SrqRing>> {
        Err(libc::EOPNOTSUPP)
    }

    fn create_qp(
        &mut self,
        core: &mut Core,
        call: &Call,
        qp: &mut NewQp,
    ) -> Reply<(Service, Box<dyn QpRings>)>;

    /// Runs after the common checks, before `next` replaces the QP's attributes.
    fn modify_qp(
        &mut self,
        _core: &mut Core,
        _call: &Call,
        _qp: &mut Qp,
        _next: &mut QpAttr,
    ) -> Reply {
        Ok(())
    }

    /// The object, the method and the name for faults of each that [`method`](Self::method) serves.
    fn methods(&self) -> &'static [(u16, u16, &'static str)] {
        &[]
    }

    /// An ioctl method that the common code does not know.
    fn method(&mut self, _core: &mut Core, _call: &Call) -> Reply {
        Err(libc::EPROTONOSUPPORT)
    }

    /// An object has gone, or was never finished: forget the memory that it named.
    fn destroyed(&mut self, _handle: u32) {}

    /// Looks at the doorbells, and calls [`Core::ring`] and [`Core::notify`] for those rung.
    fn poll(&mut self, _core: &mut Core) {}
}

/// A CQ has no room.
pub(crate) struct Overrun;

pub(crate) trait CqRing: Send {
    fn push(&mut self, completion: &Completion, clock: u64) -> Result<(), Overrun>;

    /// Whether the CQ is armed and owes an event now. Saying yes disarms it.
    fn take_event(&mut self) -> bool {
        false
    }

    /// Moves to the ring that `call` names, and returns the depth to report.
    fn resize(&mut self, _locked: &mut Locked, _call: &Call, _entries: u32) -> Reply<u32> {
        Err(libc::EOPNOTSUPP)
    }
}

/// A QP's rings. The defaults describe a QP without a data path.
pub(crate) trait QpRings: Send {
    /// The doorbell was rung: what has been posted so far may be fetched.
    fn ring(&mut self) {}

    fn next_send(&mut self, _trace: Option<&mut Vec<Trace>>) -> Option<SendWork> {
        None
    }

    fn next_recv(&mut self) -> Option<RecvWork> {
        None
    }

    /// The vendor's word for this QP in each [`Completion`].
    fn owner(&self) -> u32 {
        0
    }

    /// The QP went to RESET.
    fn reset(&mut self) {}

    /// How many received bytes may go into a completion instead of the request's buffer.
    fn completion_room(&self, _send_queue: bool) -> u32 {
        0
    }

    /// Whether the QP has an address handle for a GID, as SRD requires of a reader or writer.
    fn knows(&self, _sender: [u8; 16]) -> bool {
        true
    }

    /// What a write with an immediate completes in place of a receive, if the QP works that way.
    fn unsolicited(&self) -> Option<RecvWork> {
        None
    }

    /// A peer's read, write or atomic on this QP has ended.
    fn served(&mut self, _op: Op, _succeeded: bool) {}

    /// A request has ended, whether or not it is signalled.
    fn completed(&mut self, _completion: &Completion) {}
}

pub(crate) trait SrqRing: Send {
    fn next_recv(&mut self) -> Option<RecvWork>;

    /// Receives posted and not yet taken.
    fn available(&self) -> u32;
}
