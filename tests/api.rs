//! Traits that users rely on, and that a new private field could take away unnoticed.

use std::error::Error;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::ops::Deref;

use rdma_verbs::*;

/// Compiles only if each type has the bounds.
macro_rules! have {
    ([$($bounds:tt)*] $($type:ty),* $(,)?) => {
        const _: () = {
            const fn check<T: $($bounds)*>() {}
            $(check::<$type>();)*
        };
    };
}

have!([Send + Debug + 'static] Worker, Event, Done, Bufs);
have!([Send + Sync + Debug + 'static] Buf, Block, Qp, Srq, Ah, ThreadDomain);
have!([Send + Sync + Debug + Clone + 'static]
    Device, Context, Pd, ParentDomain, Region, BufPool, CompChannel, CompCntr, QpSpec, SrqOptions);
have!([Send + Sync + Debug + Copy + Eq + Hash]
    QpId, SrqId, PeerId, ObjectId, Endpoint, RemoteRegion, Sender, ErrorKind, AsyncEvent);
have!([Error + Send + Sync + Into<rdma_verbs::Error> + Into<io::Error> + 'static]
    rdma_verbs::Error, Failure, Refused, raw::PostError);
have!([Send + Sync + Debug + Clone + 'static] OwnedSlice, FrozenBuf, ReleaseQueue);
have!([Error + Send + Sync + Into<rdma_verbs::Error> + Into<io::Error> + 'static]
    CloseError, FromVecError);
have!([Send + Sync + Debug + Display + Copy + Ord + Hash] topology::PciAddress, topology::Distance);
have!([Send + Sync + Debug + Clone + 'static] Waker);
have!([Send + Debug + 'static] WaitSet, Wakeup);
have!([Send + Sync + Debug + Copy + Eq + Hash + From<QpId>] Destination, QueueId);
#[cfg(feature = "tokio")]
have!([Send + Sync + Debug + Clone + 'static] WorkerHandle);
have!([AsRef<Context>] Context);
have!([Send + Sync + Debug + 'static] verbs_sim::Device, verbs_sim::Builder);
have!([Send + Sync + Deref<Target = [verbs_sim::Device]>] verbs_sim::Devices);
have!([Error + Send + Sync + 'static] verbs_sim::Error);

/// What the core's and every provider's queue have in common.
macro_rules! queues {
    ($($cq:ty),*) => { have!([CompletionQueue + Send + Sync + Debug + Display] $($cq),*); };
}

queues!(Cq);
have!([Send + Sync + Clone + Display + From<u32>] CqOptions);

#[cfg(all(feature = "mlx5", feature = "efa", feature = "hbl"))]
mod providers {
    use super::*;

    queues!(mlx5::Mlx5Cq, efa::EfaCq, hbl::HblCq);
    have!([Send + Sync + Debug + Clone + Deref<Target = Context> + AsRef<Context> + Into<Context>]
        mlx5::Mlx5Context, efa::EfaContext, hbl::HblContext);
    have!([Send + Sync + Clone + Display + From<u32> + From<CqOptions>]
        mlx5::Mlx5CqOptions, efa::EfaCqOptions);
    have!([Send + Sync + Debug + Clone + Into<QpSpec>]
        mlx5::Mlx5QpSpec, mlx5::Dci, mlx5::Dct, efa::Srd);
    have!([Send + Sync + Debug + Clone + 'static] mlx5::devx::Object, mlx5::devx::Umem, mlx5::devx::Uar);
    have!([Error + Send + Sync + Into<rdma_verbs::Error> + Into<io::Error>] mlx5::devx::CommandError);
    have!([Copy + Eq + Hash + Display] mlx5::Mlx5Flags, efa::EfaFlags, hbl::HblFlags);
    have!([Send + Sync + Debug] mlx5::KeyMaker, mlx5::QpRings, efa::QpRings, efa::EfaCompCntr,
        hbl::HblQp, hbl::HblPort, hbl::UserFifo, hbl::Encap);
}

#[cfg(feature = "alloc")]
have!([Allocator + Clone + Debug]
    alloc::Pages, alloc::HugePages, alloc::Arena, alloc::Router, alloc::Counting);

#[cfg(feature = "cm")]
have!([Send + Debug + 'static]
    cm::Listener, cm::Request, cm::Connector, cm::Connecting, cm::Connection, cm::ConnectError);
