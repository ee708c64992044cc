//! Decodes the UMR WQE, which configures or invalidates an indirect key.

use super::wqe::{SEGMENT, data_segment, take};
use crate::abi::mlx5::*;
use crate::nic::indirect::{Entry, KeyChange, Layout};
use crate::nic::regions::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};

/// What an interleaved table has where a list has its first key.
const REPEAT_BLOCK: u32 = 0x400;
/// The QP number of a key that every QP of its domain may use.
const ANY_QP: u32 = 0xff_ffff;

/// Each right, with its bit in the mask and in the key's context.
const RIGHTS: [(u32, u64, u8); 4] = [
    (
        LOCAL_WRITE,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_WRITE,
    ),
    (
        REMOTE_READ,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ,
    ),
    (
        REMOTE_WRITE,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE,
    ),
    (
        REMOTE_ATOMIC,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC,
    ),
];

const OTHER_FIELDS: u64 = MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN
    | MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR
    | MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY
    | MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN
    | MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE;

/// Decodes what follows the control segment. `None` if it is malformed, or asks for what is not
/// modelled: a table outside the WQE or at an offset, a key of one QP, signatures or encryption.
pub(super) fn decode(key: u32, mut rest: &[u8]) -> Option<KeyChange> {
    let control: mlx5_wqe_umr_ctrl_seg = take(&mut rest)?;
    let context: mlx5_wqe_mkey_context_seg = take(&mut rest)?;
    let (mask, slots) = (control.mkey_mask.get(), control.klm_octowords.get());
    let changes = |field| mask & field != 0;
    let known = RIGHTS.iter().fold(OTHER_FIELDS, |known, (_, field, _)| known | field);
    let is_modelled = control.flags & MLX5_WQE_UMR_CTRL_FLAG_INLINE != 0
        && control.translation_offset.get() == 0
        && !changes(!known)
        && !(changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN) && context.qpn_mkey.get() >> 8 != ANY_QP);
    if !is_modelled || !slots.is_multiple_of(4) || rest.len() != usize::from(slots) * SEGMENT {
        return None;
    }
    let access = RIGHTS.iter().fold((0, 0), |(changed, given), &(right, field, flag)| {
        let right_if = |is_set: bool| if is_set { right } else { 0 };
        (changed | right_if(changes(field)), given | right_if(context.access_flags & flag != 0))
    });
    Some(KeyChange {
        key,
        must_be_free: control.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE != 0,
        is_free: changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE)
            .then_some(context.free & MLX5_WQE_MKEY_CONTEXT_FREE != 0),
        tag: changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY).then_some(context.qpn_mkey.get() as u8),
        access,
        start: changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR).then_some(context.start_addr.get()),
        len: changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN).then_some(context.len.get()),
        layout: if slots == 0 { None } else { Some((layout(rest)?, slots.into())) },
    })
}

fn layout(table: &[u8]) -> Option<Layout> {
    let mut rest = table;
    let header: mlx5_wqe_umr_repeat_block_seg = take(&mut rest)?;
    if header.op.get() != REPEAT_BLOCK {
        return Some(list(table));
    }
    let mut entries = Vec::new();
    for _ in 0..header.num_ent.get() {
        let entry: mlx5_wqe_umr_repeat_ent_seg = take(&mut rest)?;
        let (count, stride) = (entry.byte_count.get().into(), entry.stride.get().into());
        entries.push(Entry { key: entry.memkey.get(), address: entry.va.get(), count, stride });
    }
    entries.retain(|entry| entry.count > 0);
    Some(Layout { entries, rounds: header.repeat_count.get() })
}

/// Its entries are data segments, so one of no bytes stands for 2 GiB. Zeroes pad it.
fn list(mut table: &[u8]) -> Layout {
    let entries = std::iter::from_fn(|| take(&mut table).map(data_segment))
        .take_while(|sge| sge.key != 0)
        .map(|sge| Entry { key: sge.key, address: sge.address, count: sge.len.into(), stride: 0 });
    Layout { entries: entries.collect(), rounds: 1 }
}
