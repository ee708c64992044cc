//! The address vector of a WQE on UD or DC.

use verbs_core::Transport;
use verbs_core::provider::Destination;

use super::wqe::{self, Segment};
use crate::sys;

/// For a transport that is not connected: which it is, and what finds a handle's address vector.
pub(super) type Addressing = (Transport, sys::PFN_mlx5dv_init_obj);

/// The address handle's vector, with the peer's number and key.
///
/// # Safety
/// The handle is a live one of an mlx5 device.
pub(super) unsafe fn vector((transport, init_obj): Addressing, to: &Destination) -> [Segment; 3] {
    let (mut object, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_ah::default());
    (object.ah.in_, object.ah.out) = (to.ah, &raw mut out);
    // SAFETY: the caller's promise. The vector lies in the handle, and is plain data of 48 bytes.
    unsafe {
        let found = init_obj(&mut object, sys::MLX5DV_OBJ_AH.into()) == 0;
        // That cannot fail for an mlx5 handle. If it did, the request would reach nobody.
        let mut vector = if found { out.av.read() } else { sys::mlx5_wqe_av::default() };
        let number = (to.qp_num | wqe::LONG_ADDRESS).to_be();
        if transport == Transport::Dci {
            (vector.dqp_dct, vector.key.dc_key) = (vector.dqp_dct | number, to.key.to_be());
        } else {
            (vector.dqp_dct, vector.key.qkey.qkey) = (number, (to.key as u32).to_be());
        }
        std::mem::transmute(vector)
    }
}
