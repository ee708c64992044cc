//! Address handles: where a datagram goes.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::defaults::{self, GidTable, Wanted};
use crate::device::{Context, Gid, GidSelector};
use crate::domain::PdCore;
use crate::error::{ErrorKind, Result};
use crate::handle::Handle;
use crate::qp::{QpSpec, Transport};
use crate::sys;

/// The path to a peer's port. [`Qp::path_to`](crate::Qp::path_to) works one out for you.
#[doc(alias = "ibv_ah_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct AhAttr {
    /// The local port.
    pub port: u8,
    /// The peer's LID, on InfiniBand. Towards another subnet it is the router's.
    pub dlid: u16,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The low bits of the local LID.
    pub src_path_bits: u8,
    /// `enum ibv_rate`; 0 is the link's own.
    pub static_rate: u8,
    /// The global route, which everything but InfiniBand within one subnet needs.
    pub grh: Option<GlobalRoute>,
}

/// The part of a path that is addressed by GID.
#[doc(alias = "ibv_global_route")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The peer's GID.
    pub dgid: Gid,
    /// The slot of the local GID.
    pub sgid_index: u8,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// On RoCE v2, the DSCP and ECN bits.
    pub traffic_class: u8,
    /// Twenty bits that spread flows over paths.
    pub flow_label: u32,
}

impl GlobalRoute {
    /// From the local GID in slot `sgid_index` to `dgid`, over up to 64 routers.
    pub fn new(dgid: Gid, sgid_index: u8) -> Self {
        Self { dgid, sgid_index, hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}

impl AhAttr {
    /// From `port` to a LID in the same InfiniBand subnet.
    pub fn to_lid(port: u8, dlid: u16) -> Self {
        Self { port, dlid, service_level: 0, src_path_bits: 0, static_rate: 0, grh: None }
    }

    /// From `port` along a global route.
    pub fn to_gid(port: u8, route: GlobalRoute) -> Self {
        Self { grh: Some(route), ..Self::to_lid(port, 0) }
    }

    /// From `port` to `dgid`, with the operator's service level and traffic class. The local GID is
    /// the one that routes to `dgid`, among those that `from` allows or else the environment does.
    /// On InfiniBand, set [`dlid`](Self::dlid) too.
    ///
    /// # Errors
    /// `Unreachable` if the port is not active, or has no such GID of the peer's IP version.
    /// `InvalidInput` if the device has no such port, or one of the operator's variables is malformed.
    pub fn resolve(
        context: &Context,
        port: u8,
        from: Option<&GidSelector>,
        dgid: Gid,
    ) -> Result<Self> {
        let mut settings = QpSpec::new(Transport::Ud).port(port).0;
        // A path has no P_Key, so that variable is not read.
        (settings.gid, settings.pkey_index) = (from.cloned(), Some(0));
        let attr = defaults::settle(context, &mut settings)?;
        let mut wanted = Wanted::new(from, &settings.inherited);
        wanted.peer = Some(dgid);
        let local = GidTable::read(context, &attr)?.require(wanted)?;
        if local.gid.is_ipv4() != dgid.is_ipv4() {
            let cause = format!("port {port} has no GID of the same IP version as {dgid}");
            return Err(context.error(ErrorKind::Unreachable, cause));
        }
        let route = GlobalRoute::new(dgid, local.index as u8);
        let route = GlobalRoute { traffic_class: settings.traffic_class(), ..route };
        Ok(Self { service_level: settings.service_level(), ..Self::to_gid(port, route) })
    }

    pub(crate) fn to_c(self) -> sys::ibv_ah_attr {
        let grh = self.grh.map(|route| sys::ibv_global_route {
            dgid: route.dgid.to_c(),
            flow_label: route.flow_label,
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        });
        sys::ibv_ah_attr {
            grh: grh.unwrap_or_default(),
            dlid: self.dlid,
            sl: self.service_level,
            src_path_bits: self.src_path_bits,
            static_rate: self.static_rate,
            is_global: grh.is_some().into(),
            port_num: self.port,
        }
    }

    pub(crate) fn from_c(attr: &sys::ibv_ah_attr) -> Self {
        let grh = (attr.is_global != 0).then(|| GlobalRoute {
            dgid: Gid::from_c(attr.grh.dgid),
            sgid_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            flow_label: attr.grh.flow_label,
        });
        Self {
            port: attr.port_num,
            dlid: attr.dlid,
            service_level: attr.sl,
            src_path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            grh,
        }
    }
}

impl fmt::Display for AhAttr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the path from port {}", self.port)?;
        match self.grh {
            Some(route) => write!(f, ", GID slot {}, to {}", route.sgid_index, route.dgid),
            None => write!(f, " to LID {:#x}", self.dlid),
        }
    }
}

/// An address handle (AH): the path to a peer's port, for datagrams in the raw tier. A
/// [`Worker`](crate::Worker) has peers instead.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// use rdma_verbs::Qp;
/// use rdma_verbs::raw::{SendFlags, SendWr, Sge};
///
/// let cq = ctx.create_cq(16)?;
/// let qp = Qp::builder(&pd, Ud::new(), &cq).build()?;
/// qp.start()?;
/// # let peer = qp.endpoint()?;
/// let ah = pd.create_ah(&qp.path_to(&peer)?)?;
/// let data = [Sge::inline(b"hello")];
/// let request = SendWr::send(1, &data).flags(SendFlags::INLINE | SendFlags::SIGNALED);
/// // SAFETY: inline data is copied during the call, and `ah` lives until the completion.
/// unsafe { qp.post_send(&mut [request.to(&ah, peer.qp_num(), peer.key())]) }?;
/// while cq.poll(&mut [Default::default()])?.is_empty() {}
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_ah")]
pub struct Ah(Handle<sys::ibv_ah, Arc<PdCore>>);

impl Ah {
    pub(crate) fn new(pd: &Arc<PdCore>, attr: &AhAttr) -> Result<Self> {
        let context = pd.context();
        context.require_data_path("creating an address handle")?;
        context.require_port(attr.port)?;
        let create = context.verbs().ibv_create_ah.get()?;
        let destroy = context.verbs().ibv_destroy_ah.named()?;
        let raw = context
            // SAFETY: the domain is live, and the attributes are a temporary that outlives the call.
            .pointer("ibv_create_ah", || unsafe { create(pd.raw(), &mut attr.to_c()) })
            .map_err(|error| crate::qp::unresolved(context, error, attr, None))?;
        // SAFETY: the address handle is new, and this is its library's destructor.
        Ok(Self(unsafe { context.own(raw, destroy, Arc::clone(pd)) }))
    }

    /// The device that the handle is on.
    pub fn context(&self) -> &Context {
        self.0.parents().context()
    }

    /// The `struct ibv_ah *`, valid as long as `self` is.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Destroys the handle now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    #[doc(alias = "ibv_destroy_ah")]
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

impl fmt::Debug for Ah {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ah").field(&self.0).finish()
    }
}
