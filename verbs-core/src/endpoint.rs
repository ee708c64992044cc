//! What one side tells the other in order to connect.

use std::fmt;

use crate::device::{Gid, LinkLayer, Mtu};
use crate::qp::{DEFAULT_QKEY, Ece, EceTerms, Transport};
use crate::wire::{self, Fields, Record};

/// QP numbers and packet sequence numbers have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;

/// Everything that a peer needs to reach one queue pair.
///
/// Get it from [`Worker::endpoint`](crate::Worker::endpoint) or [`Qp::endpoint`](crate::Qp::endpoint),
/// and carry its [encoding](Self::to_bytes) over by any means. For a peer that speaks a format of
/// its own, use the accessors one way and [`new`](Self::new) the other.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { mut worker, .. } = rig("mlx5");
/// # let (qp, theirs) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
/// # let (socket, other_end) = std::os::unix::net::UnixStream::pair()?;
/// # worker.endpoint(theirs)?.write_to(&other_end)?;
/// // Both sides do this, over any stream.
/// worker.endpoint(qp)?.write_to(&socket)?;
/// let peer = Endpoint::read_from(&socket)?;
/// worker.connect(qp, &peer)?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) transport: Transport,
    pub(crate) link_layer: LinkLayer,
    /// The peer must address this port by GID.
    pub(crate) needs_grh: bool,
    pub(crate) mtu: Mtu,
    pub(crate) max_reads: u8,
    pub(crate) lid: u16,
    pub(crate) qp_num: u32,
    pub(crate) psn: u32,
    pub(crate) key: u64,
    pub(crate) gid: Gid,
    pub(crate) ece: Option<EceTerms>,
}

impl Endpoint {
    /// Describes the peer's QP number `qp_num`; add its LID or its GID. Unless told otherwise, it
    /// starts at sequence number 0, takes any MTU, serves one read at a time, and has the
    /// default Q_Key.
    pub fn new(transport: Transport, qp_num: u32) -> Self {
        Self {
            transport,
            link_layer: LinkLayer::UNSPECIFIED,
            needs_grh: false,
            mtu: Mtu::B8192,
            max_reads: 1,
            lid: 0,
            qp_num,
            psn: 0,
            key: DEFAULT_QKEY.into(),
            gid: Gid::default(),
            ece: None,
        }
    }

    /// Sets the LID. For a peer in another InfiniBand subnet, give that of the router which leads
    /// there: a connection by endpoints does not ask the subnet manager for it.
    #[must_use]
    pub fn with_lid(self, lid: u16) -> Self {
        Self { lid, ..self }
    }

    /// Sets the GID, by which the peer is then addressed unless it is zero.
    #[must_use]
    pub fn with_gid(self, gid: Gid) -> Self {
        Self { gid, needs_grh: !gid.is_zero(), ..self }
    }

    /// Sets the first packet sequence number that the peer sends.
    #[must_use]
    pub fn with_psn(self, psn: u32) -> Self {
        Self { psn, ..self }
    }

    /// Sets the MTU.
    #[must_use]
    pub fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// Sets how many reads and atomics the peer serves at once.
    #[must_use]
    pub fn with_max_reads(self, max_reads: u8) -> Self {
        Self { max_reads, ..self }
    }

    /// Sets the Q_Key, or a DC target's access key.
    #[must_use]
    pub fn with_key(self, key: u64) -> Self {
        Self { key, ..self }
    }

    /// Sets what the peer says about [ECE](crate::QpSpec::negotiate_ece).
    #[must_use]
    pub fn with_ece(self, terms: EceTerms) -> Self {
        Self { ece: Some(terms), ..self }
    }

    /// The queue pair's transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The queue pair's number.
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The port's LID; 0 except on InfiniBand.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The port's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// Whether the port must be addressed by GID, not by LID alone.
    pub fn needs_gid(&self) -> bool {
        self.needs_grh
    }

    /// The first packet sequence number that the queue pair sends.
    pub fn psn(&self) -> u32 {
        self.psn
    }

    /// The largest MTU that the queue pair takes. A connection uses the smaller of the two sides'.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// How many reads and atomics the queue pair serves at once.
    pub fn max_reads(&self) -> u8 {
        self.max_reads
    }

    /// The Q_Key, or a DC target's access key.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// What the queue pair says about [ECE](crate::QpSpec::negotiate_ece), if it negotiates that.
    pub fn ece(&self) -> Option<EceTerms> {
        self.ece
    }

    /// What is wrong with the fields, if anything.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.qp_num > MASK_24 || self.psn > MASK_24 {
            let (qp_num, psn) = (self.qp_num, self.psn);
            return Err(format!("its QP number {qp_num:#x} and PSN {psn:#x} must fit 24 bits"));
        }
        if self.mtu.bytes() == 0 {
            return Err(format!("its MTU is {}", self.mtu));
        }
        Ok(())
    }
}

/// The transports' codes are their positions here, from 1. Only ever append.
const TRANSPORTS: [Transport; 6] =
    [Transport::Rc, Transport::Uc, Transport::Ud, Transport::Srd, Transport::Dci, Transport::Dct];

// The bits of the flags.
const NEEDS_GRH: u8 = 1;
const HAS_ECE: u8 = 2;
const ECE_IS_ANSWER: u8 = 4;

impl Record for Endpoint {
    const MAGIC: [u8; 4] = *b"RVEP";
    const NAME: &'static str = "endpoint";

    fn encode(&self, body: &mut Vec<u8>) {
        let transport = TRANSPORTS.iter().position(|&known| known == self.transport);
        body.push(transport.map_or(0, |position| position as u8 + 1));
        body.push(self.link_layer.raw());
        let (ece_flags, ece) = match self.ece {
            None => (0, None),
            Some(EceTerms::Offer(ece)) => (HAS_ECE, Some(ece)),
            Some(EceTerms::Answer(ece)) => (HAS_ECE | ECE_IS_ANSWER, Some(ece)),
        };
        body.push(ece_flags | if self.needs_grh { NEEDS_GRH } else { 0 });
        body.push(self.mtu.raw().try_into().unwrap_or(0));
        body.push(self.max_reads);
        body.extend(self.lid.to_be_bytes());
        body.extend(self.qp_num.to_be_bytes());
        body.extend(self.psn.to_be_bytes());
        body.extend(self.key.to_be_bytes());
        body.extend(self.gid.octets());
        if let Some(ece) = ece {
            body.extend(ece.vendor_id.to_be_bytes());
            body.extend(ece.options.to_be_bytes());
        }
    }

    fn decode(body: &mut Fields<'_>) -> Result<Self, String> {
        let [transport, link_layer, flags, mtu, max_reads] = body.take()?;
        let known = TRANSPORTS.get(usize::from(transport).wrapping_sub(1));
        let endpoint = Self {
            transport: *known.ok_or_else(|| format!("its transport {transport} is unknown"))?,
            link_layer: LinkLayer::from_raw(link_layer),
            needs_grh: flags & NEEDS_GRH != 0,
            mtu: Mtu::from_raw(mtu.into()),
            max_reads,
            lid: u16::from_be_bytes(body.take()?),
            qp_num: u32::from_be_bytes(body.take()?),
            psn: u32::from_be_bytes(body.take()?),
            key: u64::from_be_bytes(body.take()?),
            gid: Gid::from(body.take::<16>()?),
            ece: decode_ece(flags, body),
        };
        endpoint.check().map(|()| endpoint)
    }
}

/// The first release ignored these flags, so they mean nothing without their fields.
fn decode_ece(flags: u8, body: &mut Fields<'_>) -> Option<EceTerms> {
    let mut word = || body.take().ok().map(u32::from_be_bytes);
    let ece = Some(Ece::new(word()?, word()?)).filter(|_| flags & HAS_ECE != 0)?;
    Some(if flags & ECE_IS_ANSWER == 0 { EceTerms::Offer(ece) } else { EceTerms::Answer(ece) })
}

wire::codec!(Endpoint);

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} QP {:#x} at ", self.transport, self.qp_num)?;
        if self.needs_grh { write!(f, "{}", self.gid) } else { write!(f, "LID {:#x}", self.lid) }
    }
}
