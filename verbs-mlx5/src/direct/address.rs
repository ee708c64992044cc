//! The address vector of a WQE on UD or DC.

use verbs_core::Transport;
use verbs_core::provider::{Destination, PeerWords};

use super::wqe::{self, Segment};
use crate::sys;

/// Which of a peer's two first segments a queue pair uses. A peer serves any queue pair of its worker,
/// and UD and DC differ in that segment.
#[derive(Clone, Copy, Default)]
pub(super) enum Addressing {
    #[default]
    Datagram,
    Dc,
}

impl Addressing {
    pub(super) fn of(transport: Transport) -> Self {
        if transport == Transport::Dci { Self::Dc } else { Self::Datagram }
    }

    /// The vector, from what [`words`] has made.
    #[inline(always)]
    pub(super) fn vector(self, words: &PeerWords) -> [Segment; 3] {
        let (segments, _) = words.as_chunks();
        [segments[self as usize], segments[2], segments[3]]
    }
}

/// The address handle's vector, with the peer's number and key. `None` if libmlx5 does not give it.
///
/// # Safety
/// The handle is a live one of an mlx5 device.
pub(super) unsafe fn words(
    init_obj: sys::PFN_mlx5dv_init_obj,
    to: &Destination,
) -> Option<PeerWords> {
    let (mut object, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_ah::default());
    (object.ah.in_, object.ah.out) = (to.ah, &raw mut out);
    // SAFETY: the caller's promise. The vector lies in the handle, and is plain data of 48 bytes.
    unsafe {
        (init_obj(&mut object, sys::MLX5DV_OBJ_AH.into()) == 0).then_some(())?;
        let (mut datagram, mut dc) = (out.av.read(), out.av.read());
        let number = (to.qp_num | wqe::LONG_ADDRESS).to_be();
        (datagram.dqp_dct, datagram.key.qkey.qkey) = (number, (to.key as u32).to_be());
        (dc.dqp_dct, dc.key.dc_key) = (dc.dqp_dct | number, to.key.to_be());
        let [datagram, dc] = [datagram, dc].map(|all| std::mem::transmute::<_, [Segment; 3]>(all));
        [datagram[0], dc[0], dc[1], dc[2]].as_flattened().try_into().ok()
    }
}
