//! The UMR work request, which gives an indirect key its rights and its table.
//!
//! It is what `mlx5dv_wr_mr_list` and `mlx5dv_wr_mr_interleaved` write. Those are not called, because
//! before release 61 libmlx5 adds up a list's length in an `int`, and so gets it wrong from 2 GiB on.

use verbs_core::Access;

/// A WQE is made of segments of four big-endian words.
pub(super) type Segment = [u32; 4];

/// The bytes of one entry of a list: "up to 2GB", in `mlx5_wqe_umr_klm_seg`.
pub(super) const MAX_LIST_ENTRY: usize = 1 << 31;

/// The segments before the table: `mlx5_wqe_ctrl_seg`, then three of `mlx5_wqe_umr_ctrl_seg`, and four
/// of `mlx5_wqe_mkey_context_seg`.
const HEADER: usize = 8;

const OPCODE_UMR: u32 = 0x25;
const CQ_UPDATE: u32 = 8;
const FLAG_INLINE: u32 = 0x80;
/// The fields to change: the length, the tag, the four rights, and whether the key is free.
const MKEY_MASK: u32 = 1 | 1 << 13 | 0xf << 18 | 1 << 29;
const ANY_QP: u32 = 0xff_ffff;
const REPEAT_BLOCK: u32 = 0x400;

const ACCESS_FLAGS: [(Access, u32); 4] = [
    (Access::LOCAL_WRITE, 0x08),
    (Access::REMOTE_READ, 0x10),
    (Access::REMOTE_WRITE, 0x20),
    (Access::REMOTE_ATOMIC, 0x40),
];

/// `mlx5_wqe_umr_klm_seg`.
pub(super) struct ListEntry {
    pub key: u32,
    pub address: u64,
    pub count: u32,
}

/// `mlx5_wqe_umr_repeat_ent_seg`.
pub(super) struct StridedEntry {
    pub key: u32,
    pub address: u64,
    pub count: u16,
    pub stride: u16,
}

/// Where a key's bytes are.
pub(super) enum Table {
    List(Vec<ListEntry>),
    Interleaved { entries: Vec<StridedEntry>, rounds: u32 },
}

impl Table {
    /// The key's size in bytes.
    pub fn len(&self) -> usize {
        match self {
            Self::List(entries) => entries.iter().map(|entry| entry.count as usize).sum(),
            Self::Interleaved { entries, rounds } => round_len(entries) as usize * *rounds as usize,
        }
    }

    /// Its segments, with the zeroes that pad it to 64 bytes.
    pub fn slots(&self) -> usize {
        let used = match self {
            Self::List(entries) => entries.len(),
            Self::Interleaved { entries, .. } => entries.len() + 1,
        };
        used.next_multiple_of(4)
    }
}

fn round_len(entries: &[StridedEntry]) -> u32 {
    entries.iter().map(|entry| u32::from(entry.count)).sum()
}

fn ending_in(first: u32, second: u32, wide: u64) -> Segment {
    [first, second, (wide >> 32) as u32, wide as u32]
}

/// The signalled WQE that configures the key with the index of `key`, and gives it the tag of `key`.
pub(super) fn wqe(qp_num: u32, key: u32, access: Access, table: &Table) -> Vec<Segment> {
    let (slots, segments) = (table.slots() as u32, HEADER + table.slots());
    let given = ACCESS_FLAGS.iter().filter(|(right, _)| access.contains(*right));
    let access_flags: u32 = given.map(|(_, flag)| flag).sum();

    let control = [OPCODE_UMR, qp_num << 8 | segments as u32, CQ_UPDATE, key];
    let umr_control = [FLAG_INLINE << 24, slots << 16, 0, MKEY_MASK];
    let rights_and_tag = [access_flags << 8, ANY_QP << 8 | key & 0xff, 0, 0];
    let start_and_len = ending_in(0, 0, table.len() as u64);
    let zero = Segment::default();
    let mut wqe = vec![control, umr_control, zero, zero, rights_and_tag, start_and_len, zero, zero];
    match table {
        Table::List(entries) => {
            wqe.extend(
                entries.iter().map(|entry| ending_in(entry.count, entry.key, entry.address)),
            );
        }
        Table::Interleaved { entries, rounds } => {
            wqe.push([round_len(entries), REPEAT_BLOCK, *rounds, entries.len() as u32]);
            wqe.extend(entries.iter().map(|&StridedEntry { key, address, count, stride }| {
                ending_in(u32::from(stride) << 16 | u32::from(count), key, address)
            }));
        }
    }
    wqe.resize(segments, zero);
    wqe.into_iter().map(|segment| segment.map(u32::to_be)).collect()
}
