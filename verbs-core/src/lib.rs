//! The vendor-neutral core of `rdma-verbs`. Depend on that crate, which re-exports this one.
//!
//! There are two tiers. [`Worker`] is the safe data path. The verbs objects ([`Context`], [`Pd`],
//! [`Cq`], [`Qp`], [`Srq`], [`Ah`]) mirror C; posting to them, with the types of [`raw`], is `unsafe`.
//!
//! A child keeps its parents alive, so handles can be dropped in any order. Dropping never panics
//! or hangs, and if a destroy fails, whatever the device can still reach is leaked.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("rdma-verbs supports 64-bit Linux only");

mod ah;
mod arena;
mod barrier;
#[cfg(feature = "cm")]
pub mod cm;
mod counter;
mod cq;
pub mod defaults;
mod device;
mod domain;
mod endpoint;
mod error;
mod fork;
mod handle;
mod highest;
mod memory;
#[cfg(doctest)]
mod misuse;
mod open_enum;
#[doc(hidden)]
pub mod provider;
mod qp;
mod quirks;
#[cfg(feature = "tokio")]
mod reactor;
mod srq;
#[doc(hidden)]
pub mod sys;
pub mod topology;
mod wire;
mod worker;

pub use ah::{Ah, AhAttr, GlobalRoute};
pub use counter::{CompCntr, CompCntrCaps, CompCntrOps, CompCntrType};
pub use cq::{CompChannel, CompletionQueue, Cq, CqOptions, WcStatus};
pub use device::{
    AsyncEvent, AtomicCap, Context, Device, DeviceAttr, DeviceCaps, Gid, GidEntry, GidSelector,
    GidType, Guid, LinkLayer, Mtu, OdpOps, PkeyEntry, PortAttr, PortCounters, PortSpeed, PortState,
};
pub use domain::{
    AllocRequest, Allocation, Allocator, ParentDomain, ParentDomainBuilder, Pd, ProtectionDomain,
    ThreadDomain,
};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Result};
pub use fork::ForkStatus;
pub use handle::ObjectId;
pub use memory::{
    Access, Block, Buf, BufPool, Bufs, CloseError, DmaBuf, FromVecError, FrozenBuf, OwnedSlice,
    Prefetch, Region, RegionSlice, ReleaseQueue, RemoteKey, RemoteRegion,
};
pub use qp::{
    Ece, EceTerms, Qp, QpAttr, QpBuilder, QpCaps, QpSpec, QpState, Rc, SendOps, Transport, Uc, Ud,
};
pub use srq::{Srq, SrqAttr, SrqOptions};
#[doc(inline)]
pub use sys::library::Library;
#[cfg(feature = "tokio")]
pub use worker::WorkerHandle;
pub use worker::{
    Destination, Done, Event, Failure, Inline, Message, Op, OpKind, PageList, Pages, PeerId, QpId,
    QueueId, Received, RecvQueue, RecvRing, Refused, RingId, RingOptions, Sender, Sink, Source,
    SrqId, Unsolicited, WaitSet, Waker, Wakeup, Worker,
};

/// The requests and completions of the raw tier, which takes addresses and keys as C does.
pub mod raw {
    pub use crate::cq::{Poll, Wc, WcFlags, WcOpcode};
    pub use crate::qp::{Batch, PostError, RecvWr, SendFlags, SendWr, Sge};
}

/// The two traits, and the types that most programs on a [`Worker`] name.
pub mod prelude {
    pub use crate::{
        Access, Buf, BufPool, CompletionQueue, Context, CqOptions, Done, Endpoint, ErrorKind,
        Event, Op, OpKind, ParentDomain, Pd, PeerId, ProtectionDomain, QpId, Rc, Region,
        RemoteRegion, SrqId, SrqOptions, Uc, Ud, Worker,
    };
}
