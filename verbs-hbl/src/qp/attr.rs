//! The attributes that libhbl adds to a queue pair's.

use verbs_core::provider::{ContextExt, ErrorExt, display_flags};
use verbs_core::{ErrorKind, QpState, Result};

use crate::{Abi, Encap, Granularity, HblPort, sys};

bitflags::bitflags! {
    /// The operations that a QP's work queue takes. `WRITE` goes alone, or on some devices with
    /// `RECV_RENDEZVOUS` or `READ_RENDEZVOUS`. The others go alone.
    #[doc(alias = "hbldv_qp_wq_types")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct WqType: u32 {
        /// Writes.
        const WRITE = 1;
        /// The receiving side of a rendezvous.
        const RECV_RENDEZVOUS = 2;
        /// Reads by rendezvous.
        const READ_RENDEZVOUS = 4;
        /// The sending side of a rendezvous.
        const SEND_RENDEZVOUS = 8;
        /// The far end of reads by rendezvous, which posts nothing.
        const READ_RENDEZVOUS_ENDPOINT = 0x10;
    }

    /// What to turn on for a QP.
    #[doc(alias = "hbldv_qp_caps")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct HblQpCaps: u64 {
        /// Its packets return to their own port.
        const LOOPBACK = 1;
        /// Congestion control.
        const CONGESTION_CONTROL = 2;
        /// Compression.
        const COMPRESSION = 4;
        /// Selective acknowledgement. Only Intel's library has it.
        const SELECTIVE_ACK = 8;
        /// Encapsulation. [`HblQpAttr::encap`] turns this on, and nothing else can.
        const ENCAP = 0x10;
    }
}

display_flags!(WqType, HblQpCaps);

impl WqType {
    fn is_valid(self) -> bool {
        let beside_write = [Self::RECV_RENDEZVOUS, Self::READ_RENDEZVOUS];
        Self::all().iter().any(|alone| alone == self)
            || beside_write.contains(&(self - Self::WRITE))
    }
}

/// The attributes that libhbl adds to a [`QpAttr`](verbs_core::QpAttr). Each move reads its own
/// part of them, so one value can serve from INIT to RTS.
#[doc(alias = "hbldv_qp_attr")]
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HblQpAttr {
    wq_type: Option<WqType>,
    granularity: Option<Granularity>,
    caps: HblQpCaps,
    local_key: u32,
    remote_key: u32,
    priority: Option<u8>,
    congestion_window: u32,
    peer_entries: u32,
    pub(super) encap: Option<Encap>,
}

impl HblQpAttr {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The operations that it takes, read at INIT. The default is writes.
    pub fn wq_type(self, wq_type: WqType) -> Self {
        Self { wq_type: Some(wq_type), ..self }
    }

    /// The size of its send entries, read at INIT. The default is the port's.
    #[doc(alias = "wq_granularity")]
    pub fn granularity(self, granularity: Granularity) -> Self {
        Self { granularity: Some(granularity), ..self }
    }

    /// What to turn on, read at RTR and RTS. The default is nothing.
    pub fn caps(self, caps: HblQpCaps) -> Self {
        Self { caps, ..self }
    }

    /// The key that its peer must present, read at RTR. The default is 0.
    pub fn local_key(self, local_key: u32) -> Self {
        Self { local_key, ..self }
    }

    /// The peer's local key, read at RTS. The default is 0.
    pub fn remote_key(self, remote_key: u32) -> Self {
        Self { remote_key, ..self }
    }

    /// The priority of its packets, read at RTR and RTS. The default is libhbl's: 0 and then 1.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// The size of its congestion window, read at RTS. The default is 0.
    #[doc(alias = "congestion_wnd")]
    pub fn congestion_window(self, congestion_window: u32) -> Self {
        Self { congestion_window, ..self }
    }

    /// The entries in the peer's work queue, a power of two, read at RTS. A rendezvous needs it.
    #[doc(alias = "dest_wq_size")]
    pub fn peer_entries(self, peer_entries: u32) -> Self {
        Self { peer_entries, ..self }
    }

    /// Wraps its packets in an encapsulation of its own port, from RTR and RTS on. The QP then keeps
    /// that alive until it is destroyed.
    #[doc(alias = "encap_num")]
    pub fn encap(self, encap: &Encap) -> Self {
        Self { encap: Some(encap.clone()), ..self }
    }

    /// The C struct for a move to `state`. It checks the fields of later moves too, because the
    /// driver resets a QP whose move it refuses.
    pub(super) fn to_c(&self, port: &HblPort, state: QpState) -> Result<sys::QpAttr> {
        let context = port.context();
        let wq_type = self.wq_type.unwrap_or(WqType::WRITE);
        if !wq_type.is_valid() {
            return Err(context.invalid(format!("the work queue's type cannot be {wq_type}")));
        }
        let granularity = self.granularity.unwrap_or(port.options().granularity);
        granularity.check(context)?;
        if self.peer_entries != 0 && !self.peer_entries.is_power_of_two() {
            let cause = format!("peer_entries is {}, not a power of two", self.peer_entries);
            return Err(context.invalid(cause));
        }
        // The public library drops what it does not know. Intel's other bits need fields that we
        // leave at zero, one of them a pointer.
        let mut known = HblQpCaps::all();
        known.set(HblQpCaps::SELECTIVE_ACK, context.library().abi() != Abi::Public);
        let lacking = self.caps.difference(known);
        if !lacking.is_empty() {
            let cause = format!("the QP capability {lacking} is not available with this libhbl");
            return Err(context.error(ErrorKind::Unsupported, cause));
        }
        // The driver turns encapsulation off, without a word, for a number that it does not know.
        let (caps, encap_num) = match &self.encap {
            Some(encap) => {
                port.require_same(encap.port(), "encapsulation")?;
                context.require_within("the encapsulation's number", encap.number(), 0, 255)?;
                (self.caps | HblQpCaps::ENCAP, encap.number() as u8)
            }
            None if self.caps.contains(HblQpCaps::ENCAP) => {
                let error = context.invalid("ENCAP is set without an encapsulation");
                return Err(error.with_remedy("give one with HblQpAttr::encap"));
            }
            None => (self.caps, 0),
        };
        Ok(sys::QpAttr {
            caps: caps.bits(),
            local_key: self.local_key,
            remote_key: self.remote_key,
            congestion_wnd: self.congestion_window,
            dest_wq_size: self.peer_entries,
            wq_type: wq_type.bits(),
            wq_granularity: granularity.raw(),
            priority: self.priority.unwrap_or((state == QpState::RTS).into()),
            encap_num,
            ..Default::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::WqType;

    #[test]
    fn seven_queue_types_are_valid() {
        let valid: Vec<_> = (0..256).filter(|&n| WqType::from_bits_retain(n).is_valid()).collect();
        assert_eq!(valid, [1, 2, 3, 4, 5, 8, 16]);
    }
}
