//! Specs: what kind of queue pair to create, and how it is to connect.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::rnr::FOR_EVER;
use super::{DEFAULT_QKEY, QpVendor};
use crate::counter::{CompCntr, CompCntrOps};
use crate::defaults::Inherited;
use crate::device::{GidSelector, Mtu};
use crate::memory::Access;
use crate::worker::SrqId;

/// The service that a queue pair gives.
#[doc(alias = "ibv_qp_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// EFA's scalable reliable datagram.
    Srd,
    /// mlx5's dynamically connected initiator.
    Dci,
    /// mlx5's dynamically connected target.
    Dct,
}

impl Transport {
    /// Whether a queue pair has exactly one peer. On the others, each request can name its own.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc)
    }

    /// Whether a send arrives after the writes that were posted to the same peer before it.
    pub fn is_ordered(self) -> bool {
        !matches!(self, Self::Ud | Self::Srd)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// The values that a [`QpSpec`]'s setters of the same names set.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub transport: Transport,
    pub vendor: Option<Arc<dyn QpVendor>>,
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_sge: Option<u32>,
    pub recv_sge: u32,
    pub max_inline: Option<u32>,
    pub srq: Option<SrqId>,
    pub access: Option<Access>,
    pub qkey: u32,
    pub random_qkey: bool,
    pub port: Option<u8>,
    pub gid: Option<GidSelector>,
    pub gid_index: Option<u8>,
    pub gid_hint: Option<SocketAddr>,
    pub pkey: Option<u16>,
    pub pkey_index: Option<u16>,
    pub mtu: Option<Mtu>,
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    /// What the environment said when the queue pair was created. No setter sets it.
    pub inherited: Inherited,
    pub hop_limit: Option<u8>,
    pub flow_label: Option<u32>,
    pub ack_timeout: Duration,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_delay: Option<Duration>,
    pub waits_for_receives: bool,
    pub max_reads: Option<u8>,
    pub negotiate_ece: bool,
    pub comp_cntrs: Vec<(CompCntr, CompCntrOps)>,
}

/// Any spec: [`Rc`], [`Uc`], [`Ud`] or a provider's. Convert to it to choose one at run time.
///
/// Every spec has these setters. One that means nothing on a transport is ignored there.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { mut worker, .. } = rig("mlx5");
/// use rdma_verbs::{QpSpec, Transport};
///
/// # let reliable = true;
/// let spec: QpSpec = if reliable { Rc::new().into() } else { Ud::new().into() };
/// let qp = worker.create_qp(spec.send_depth(256).recv_depth(16))?;
/// assert_eq!(worker.qp_caps(qp)?.transport, Transport::Rc);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QpSpec(pub(crate) Settings);

/// Defines the setters on [`QpSpec`], and a macro that forwards them all from another spec.
macro_rules! setters {
    ($d:tt $($(#[$doc:meta])* $name:ident: $type:ty $(, replaces $other:ident)?;)*) => {
        impl QpSpec {$(
            $(#[$doc])*
            pub fn $name(mut self, $name: $type) -> Self {
                self.0.$name = $name.into();
                $(self.0.$other = Default::default();)?
                self
            }
        )*}

        /// Gives a struct with a field `spec: QpSpec` the setters of that field.
        #[doc(hidden)]
        #[macro_export]
        macro_rules! __forward_spec {
            ($d spec:ty) => {
                const _: () = {
                    use ::std::net::SocketAddr;
                    use ::std::time::Duration;
                    use $crate::{Access, GidSelector, Mtu, SrqId};

                    /// The options that every spec has.
                    impl $d spec {$(
                        $(#[$doc])*
                        pub fn $name(mut self, $name: $type) -> Self {
                            self.spec = self.spec.$name($name);
                            self
                        }
                    )*

                        /// As [`QpSpec::wait_for_receives`].
                        pub fn wait_for_receives(mut self) -> Self {
                            self.spec = self.spec.wait_for_receives();
                            self
                        }

                        /// As [`QpSpec::random_qkey`].
                        pub fn random_qkey(mut self) -> Self {
                            self.spec = self.spec.random_qkey();
                            self
                        }

                        /// Has `counter` count `ops`. Each call adds a counter, and each operation
                        /// takes one.
                        pub fn comp_cntr(
                            mut self,
                            counter: &$crate::CompCntr,
                            ops: $crate::CompCntrOps,
                        ) -> Self {
                            self.spec = self.spec.comp_cntr(counter, ops);
                            self
                        }
                    }
                };
            };
        }
    };
}

setters! { $
    /// How many sends, writes, reads and atomics can be outstanding. The default is 128.
    #[doc(alias = "max_send_wr")]
    send_depth: u32;
    /// How many receives can be outstanding. The default is 128.
    #[doc(alias = "max_recv_wr")]
    recv_depth: u32;
    /// SGEs in one send, write or read. The default is 4, or the device's limit if lower.
    #[doc(alias = "max_send_sge")]
    send_sge: u32;
    /// SGEs in one receive. The default is 1.
    #[doc(alias = "max_recv_sge")]
    recv_sge: u32;
    /// Bytes of inline data. The default is 64 on mlx5 and rxe, 32 on EFA, and 32 to 64 on other
    /// devices where inline data works.
    #[doc(alias = "max_inline_data")]
    max_inline: u32;
    /// Takes its receives from an SRQ of the same `Worker`.
    srq: SrqId;
    /// What peers may do through it, where a region allows that too. The default is everything.
    #[doc(alias = "qp_access_flags")]
    access: Access;
    /// The key that datagrams to it must carry. The default is `0x11111111`.
    qkey: u32, replaces random_qkey;
    /// The local port. The default is the first active one that has the GID and the P_Key to use,
    /// unless `VERBS_DEVICE` names another.
    port: u8;
    /// The local GID, by address, subnet or interface. On InfiniBand, setting it makes packets carry
    /// a global route.
    ///
    /// On RoCE the default is an address of this network namespace, within `VERBS_GID_SUBNET`. If
    /// the peer is known before this side's endpoint is asked for, it is the one that routes to it.
    gid: GidSelector, replaces gid_index;
    /// The slot of the local GID, in place of [`gid`](Self::gid). Slots differ between hosts, and
    /// move. On InfiniBand, setting it makes packets carry a global route.
    #[doc(alias = "sgid_index")]
    gid_index: u8, replaces gid;
    /// The local address of a socket that reaches the peer, such as the one that carries the
    /// endpoints. Where several GIDs would do, the one with that address is taken.
    gid_hint: SocketAddr;
    /// The partition, by its key, whose top bit does not matter. On InfiniBand the default is that
    /// of `VERBS_PKEY`, or else the port's first full membership.
    pkey: u16, replaces pkey_index;
    /// The slot of the partition key, in place of [`pkey`](Self::pkey).
    pkey_index: u16, replaces pkey;
    /// An MTU lower than the port's. A connection uses the smaller of the two sides'.
    #[doc(alias = "path_mtu")]
    mtu: Mtu;
    /// The service level, 0 to 15. The default is `VERBS_SERVICE_LEVEL`, or else 0.
    #[doc(alias = "sl")]
    service_level: u8;
    /// The traffic class: on RoCE v2, the DSCP value times four. The default is
    /// `VERBS_TRAFFIC_CLASS`, or else 0.
    traffic_class: u8;
    /// How many routers a packet may pass. The default is 64. On RoCE v2, Linux takes it from the
    /// IP route instead.
    hop_limit: u8;
    /// Twenty bits that spread flows over paths. The default is 0.
    flow_label: u32;
    /// How long to wait for an acknowledgement, rounded up to 4.096 µs times a power of two. The
    /// default is 268 ms. `Duration::MAX` is for ever.
    #[doc(alias = "timeout")]
    ack_timeout: Duration;
    /// Retries after a timeout, 0 to 7. The default is 6, because rxe takes 7 as for ever.
    #[doc(alias = "retry_cnt")]
    retries: u8;
    /// Retries when the peer has no receive posted, 0 to 6, or 7 for ever. The default is 6, and 7
    /// on SRD.
    #[doc(alias = "rnr_retry")]
    rnr_retries: u8;
    /// How long a peer waits before such a retry, rounded up to one of 32 steps from 10 µs to
    /// 655 ms. The default is 82 ms, unless both sides [wait](Self::wait_for_receives).
    #[doc(alias = "min_rnr_timer")]
    rnr_delay: Duration;
    /// How many reads and atomics are under way at once, each way. The default is 16, or less if
    /// either side needs it. With 0 on either side, the connection has neither.
    #[doc(alias = "max_rd_atomic", alias = "max_dest_rd_atomic")]
    max_reads: u8;
    /// Whether an RC queue pair agrees with its peer on the vendor's transport options (ECE), such as
    /// selective repeat. The default is not to. Unless both sides ask and both devices have ECE, they
    /// connect without it, as they always do through the connection manager.
    ///
    /// If one side connects before it asks for its own endpoint, as in NCCL, they get what their
    /// devices have in common. If both endpoints are out first, they get ECE only if the devices offer
    /// the same. `negotiated_ece` on the queue pair or its worker has the result.
    negotiate_ece: bool;
}

impl QpSpec {
    pub(crate) fn new(transport: Transport) -> Self {
        Self(Settings {
            transport,
            vendor: None,
            send_depth: 128,
            recv_depth: 128,
            send_sge: None,
            recv_sge: 1,
            max_inline: None,
            srq: None,
            access: None,
            qkey: DEFAULT_QKEY,
            random_qkey: false,
            port: None,
            gid: None,
            gid_index: None,
            gid_hint: None,
            pkey: None,
            pkey_index: None,
            mtu: None,
            service_level: None,
            traffic_class: None,
            inherited: Inherited::default(),
            hop_limit: None,
            flow_label: None,
            ack_timeout: Duration::from_millis(268),
            retries: 6,
            rnr_retries: 6,
            rnr_delay: None,
            waits_for_receives: false,
            max_reads: None,
            negotiate_ece: false,
            comp_cntrs: Vec::new(),
        })
    }

    /// Makes a send wait for as long as the peer has no receive posted, as in NCCL and UCX, where by
    /// default it fails after half a second. A dead peer is still an error.
    ///
    /// Set it on both sides. Each then retries for ever, and has the other retry after 0.64 ms, not
    /// 82 ms. A peer that does not say that it waits too, such as an older release, keeps the long
    /// delay. A DC target cannot know, so all its initiators need this if it has it.
    #[doc(alias = "rnr_retry", alias = "min_rnr_timer")]
    pub fn wait_for_receives(mut self) -> Self {
        self.0.waits_for_receives = true;
        self.rnr_retries(FOR_EVER)
    }

    /// Gives each UD or SRD queue pair a Q_Key of its own, as libfabric does. Its endpoint carries that.
    ///
    /// Devices use QP numbers again, EFA at once. With a shared key, a datagram for a closed queue
    /// pair, or for the previous job, reaches its successor, and both sides see success.
    ///
    /// A datagram does not tell its sender's key. So [`reply_to`](crate::Worker::reply_to) then finds
    /// only peers that were added, and a peer must add this side before it can reply.
    pub fn random_qkey(mut self) -> Self {
        self.0.random_qkey = true;
        self
    }

    /// Has `counter` count `ops`. Each call adds a counter, and each operation takes one.
    pub fn comp_cntr(mut self, counter: &CompCntr, ops: CompCntrOps) -> Self {
        self.0.comp_cntrs.push((counter.clone(), ops));
        self
    }

    /// The transport that it asks for.
    pub fn transport(&self) -> Transport {
        self.0.transport
    }
}

impl Settings {
    /// The program's service level, or else the operator's, or else 0.
    pub fn service_level(&self) -> u8 {
        self.service_level.or(self.inherited.service_level).unwrap_or(0)
    }

    /// The program's traffic class, or else the operator's, or else 0.
    pub fn traffic_class(&self) -> u8 {
        self.traffic_class.or(self.inherited.traffic_class).unwrap_or(0)
    }

    /// [`ack_timeout`](Self::ack_timeout) in the specification's code.
    pub fn timeout_code(&self) -> u8 {
        timeout_code(self.ack_timeout)
    }
}

/// An ACK timeout in the specification's code.
pub(crate) fn timeout_code(timeout: Duration) -> u8 {
    (1..=31).find(|&code: &u8| Duration::from_nanos(4096 << code) >= timeout).unwrap_or(0)
}

macro_rules! plain_spec {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name {
            spec: QpSpec,
        }

        impl $name {
            /// The defaults.
            pub fn new() -> Self {
                Self { spec: QpSpec::new(Transport::$name) }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl From<$name> for QpSpec {
            fn from(spec: $name) -> Self {
                spec.spec
            }
        }

        __forward_spec!($name);
    };
}

plain_spec! {
    /// A reliable connection: every operation, delivered once and in order, to one peer.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { mut worker, .. } = rig("mlx5");
    /// let spec = Rc::new().send_depth(256).max_inline(128).wait_for_receives();
    /// let qp = worker.create_qp(spec)?;
    /// assert!(worker.qp_caps(qp)?.max_inline >= 128); // a device may grant more
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    #[doc(alias = "IBV_QPT_RC")]
    Rc
}
plain_spec! {
    /// An unreliable connection: sends and writes to one peer, which may be lost.
    #[doc(alias = "IBV_QPT_UC")]
    Uc
}
plain_spec! {
    /// Unreliable datagrams: sends of up to one MTU to any peer, which may be lost.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { pd, mut worker, .. } = rig("mlx5");
    /// let (qp, other) = (worker.create_qp(Ud::new())?, worker.create_qp(Ud::new())?);
    /// worker.recv(other, pd.alloc_buf(64)?, 1)?; // a datagram that finds no receive is dropped
    /// let peer = worker.add_peer(qp, &worker.endpoint(other)?)?;
    /// worker.post(qp, Op::send_inline(b"hello").to(peer), 2)?;
    /// # for _ in 0..2 { next_done(&mut worker).result()?; }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    #[doc(alias = "IBV_QPT_UD")]
    Ud
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_round_up_to_the_specifications_codes() {
        let spec = || QpSpec::new(Transport::Rc);
        assert_eq!(spec().0.timeout_code(), 16);
        for (timeout, code) in
            [(Duration::ZERO, 1), (Duration::from_millis(67), 14), (Duration::MAX, 0)]
        {
            assert_eq!(spec().ack_timeout(timeout).0.timeout_code(), code);
        }
    }
}
