//! What a device can do beyond plain verbs.

use std::time::Duration;

use verbs_core::provider::{ContextExt, display_flags};
use verbs_core::{Context, OdpOps, Result};

use crate::{Compression, sys};

bitflags::bitflags! {
    /// The features of an mlx5 device that are simply there or not.
    #[doc(alias = "mlx5dv_context_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Mlx5Flags: u64 {
        /// A CQE names its queue by user index, not by QP number.
        const CQE_V1 = sys::MLX5DV_CONTEXT_FLAGS_CQE_V1 as u64;
        /// One WQE can carry several raw packets.
        const MPW_ALLOWED = sys::MLX5DV_CONTEXT_FLAGS_MPW_ALLOWED as u64;
        /// Those packets can differ in size.
        const ENHANCED_MPW = sys::MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW as u64;
        /// 128-byte CQEs can be compressed.
        const CQE_128B_COMP = sys::MLX5DV_CONTEXT_FLAGS_CQE_128B_COMP as u64;
        /// 128-byte CQEs can be padded.
        const CQE_128B_PAD = sys::MLX5DV_CONTEXT_FLAGS_CQE_128B_PAD as u64;
        /// RC can count its credits in packets.
        const PACKET_BASED_CREDIT_MODE = sys::MLX5DV_CONTEXT_FLAGS_PACKET_BASED_CREDIT_MODE as u64;
        /// The device can stamp completions with the time of day itself.
        const REAL_TIME_TS = sys::MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS as u64;
        /// A WQE can be written to the doorbell register. Old releases, 44 among them, never say.
        const BLUEFLAME = sys::MLX5DV_CONTEXT_FLAGS_BLUEFLAME as u64;
    }
}

display_flags!(Mlx5Flags);

/// The capabilities of an mlx5 device.
///
/// `None` means that the library did not report the field: the device or the release of rdma-core
/// does not know it. A device that knows a feature and lacks it reports zeroes.
#[doc(alias = "mlx5dv_context")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mlx5Caps {
    /// The features that have no limits to report.
    pub flags: Mlx5Flags,
    /// CQE compression.
    pub compression: Option<CompressionCaps>,
    /// Receive work queues whose entries take several packets each.
    pub striding_rq: Option<StridingRqCaps>,
    /// The checksum and segmentation offloads of software parsing, as `MLX5DV_SW_PARSING*` bits.
    pub sw_parsing_offloads: Option<u32>,
    /// The tunnels whose inner packets are offloaded, as `mlx5dv_tunnel_offloads` bits.
    pub tunnel_offloads: Option<u32>,
    /// Doorbell registers for thread domains, on kernels that set them aside at open.
    pub max_dynamic_bfregs: Option<u32>,
    /// How long a snapshot of the clock's conversion stays valid.
    pub max_clock_info_age: Option<Duration>,
    /// What DC can do on memory that is paged on demand.
    pub dc_odp: Option<OdpOps>,
    /// Ports in the device's bond.
    pub lag_ports: Option<u8>,
    /// Streams within one DC initiator.
    pub dci_streams: Option<DciStreamCaps>,
    /// Bytes in one copy by the device.
    pub max_memcpy_len: Option<usize>,
    /// Reads and atomics that a DC target serves at once.
    pub max_dc_rd_atom: Option<u64>,
    /// Reads and atomics that a DC initiator can have under way.
    pub max_dc_init_rd_atom: Option<u64>,
    /// Receive depths of queue pairs that place data out of order.
    pub out_of_order: Option<OutOfOrderCaps>,
}

/// What a device offers for [`Mlx5CqOptions::compression`](crate::Mlx5CqOptions::compression).
#[doc(alias = "mlx5dv_cqe_comp_caps")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompressionCaps {
    /// How many completions it packs together at most.
    pub max_entries: u32,
    /// Its formats; none if it does not compress.
    pub formats: Vec<Compression>,
}

/// The limits of a striding receive queue, as powers of two.
#[doc(alias = "mlx5dv_striding_rq_caps")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StridingRqCaps {
    /// The least log2 of the bytes in a stride.
    pub min_log_stride_size: u32,
    /// The greatest log2 of the bytes in a stride.
    pub max_log_stride_size: u32,
    /// The least log2 of the strides in an entry.
    pub min_log_strides: u32,
    /// The greatest log2 of the strides in an entry.
    pub max_log_strides: u32,
}

/// The limits of a DC initiator's streams, as powers of two.
#[doc(alias = "mlx5dv_dci_streams_caps")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DciStreamCaps {
    /// log2 of how many run at once.
    pub max_log_concurrent: u8,
    /// log2 of how many can fail before the initiator does.
    pub max_log_errored: u8,
}

/// The greatest receive depth with out-of-order placement, by transport; 0 where there is none.
#[doc(alias = "mlx5dv_ooo_recv_wrs_caps")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfOrderCaps {
    /// On RC.
    pub max_rc: u32,
    /// On UC.
    pub max_uc: u32,
    /// On UD.
    pub max_ud: u32,
    /// On a DC target.
    pub max_dct: u32,
}

/// The fields that [`Mlx5Caps`] has. A bit must never name a field that the C struct lacks.
const WANTED: u32 = sys::MLX5DV_CONTEXT_MASK_CQE_COMPRESION
    | sys::MLX5DV_CONTEXT_MASK_SWP
    | sys::MLX5DV_CONTEXT_MASK_STRIDING_RQ
    | sys::MLX5DV_CONTEXT_MASK_TUNNEL_OFFLOADS
    | sys::MLX5DV_CONTEXT_MASK_DYN_BFREGS
    | sys::MLX5DV_CONTEXT_MASK_CLOCK_INFO_UPDATE
    | sys::MLX5DV_CONTEXT_MASK_DC_ODP_CAPS
    | sys::MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS
    | sys::MLX5DV_CONTEXT_MASK_DCI_STREAMS
    | sys::MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH
    | sys::MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM
    | sys::MLX5DV_CONTEXT_MASK_OOO_RECV_WRS;

impl Mlx5Caps {
    /// Everything. The library sends the device a command for `dc_odp`.
    pub(crate) fn query(context: &Context) -> Result<Self> {
        Self::query_mask(context, WANTED)
    }

    /// What the library knows without asking the device: all but `dc_odp`.
    pub(crate) fn cached(context: &Context) -> Result<Self> {
        Self::query_mask(context, WANTED & !sys::MLX5DV_CONTEXT_MASK_DC_ODP_CAPS)
    }

    fn query_mask(context: &Context, mask: u32) -> Result<Self> {
        let query = sys::functions_for(context.device())?.mlx5dv_query_device.get()?;
        let mut raw = sys::mlx5dv_context { comp_mask: mask.into(), ..Default::default() };
        // SAFETY: the context is a live mlx5 one, and `raw` has every field that the mask names.
        let call = || unsafe { query(context.as_raw().cast(), &mut raw) };
        context.status("mlx5dv_query_device", call)?;
        Ok(Self::from_c(&raw))
    }

    fn from_c(raw: &sys::mlx5dv_context) -> Self {
        let has = |bit: u32| raw.comp_mask & u64::from(bit) != 0;
        let (packing, strides) = (&raw.cqe_comp_caps, &raw.striding_rq_caps);
        let (streams, unordered) = (&raw.dci_streams_caps, &raw.ooo_recv_wrs_caps);
        let offered = |bit: &u32| packing.max_num > 0 && packing.supported_format & bit != 0;
        let formats = (0..u32::BITS).map(|shift| 1 << shift).filter(offered);
        let dc_reads = has(sys::MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM);
        Self {
            flags: Mlx5Flags::from_bits_retain(raw.flags),
            compression: has(sys::MLX5DV_CONTEXT_MASK_CQE_COMPRESION).then(|| CompressionCaps {
                max_entries: packing.max_num,
                formats: formats.map(Compression::from_raw).collect(),
            }),
            striding_rq: has(sys::MLX5DV_CONTEXT_MASK_STRIDING_RQ).then_some(StridingRqCaps {
                min_log_stride_size: strides.min_single_stride_log_num_of_bytes,
                max_log_stride_size: strides.max_single_stride_log_num_of_bytes,
                min_log_strides: strides.min_single_wqe_log_num_of_strides,
                max_log_strides: strides.max_single_wqe_log_num_of_strides,
            }),
            sw_parsing_offloads: has(sys::MLX5DV_CONTEXT_MASK_SWP)
                .then_some(raw.sw_parsing_caps.sw_parsing_offloads),
            tunnel_offloads: has(sys::MLX5DV_CONTEXT_MASK_TUNNEL_OFFLOADS)
                .then_some(raw.tunnel_offloads_caps),
            max_dynamic_bfregs: has(sys::MLX5DV_CONTEXT_MASK_DYN_BFREGS)
                .then_some(raw.max_dynamic_bfregs),
            max_clock_info_age: has(sys::MLX5DV_CONTEXT_MASK_CLOCK_INFO_UPDATE)
                .then_some(Duration::from_nanos(raw.max_clock_info_update_nsec)),
            dc_odp: has(sys::MLX5DV_CONTEXT_MASK_DC_ODP_CAPS)
                .then_some(OdpOps::from_bits_retain(raw.dc_odp_caps)),
            lag_ports: has(sys::MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS).then_some(raw.num_lag_ports),
            dci_streams: has(sys::MLX5DV_CONTEXT_MASK_DCI_STREAMS).then_some(DciStreamCaps {
                max_log_concurrent: streams.max_log_num_concurent,
                max_log_errored: streams.max_log_num_errored,
            }),
            max_memcpy_len: has(sys::MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH)
                .then_some(raw.max_wr_memcpy_length),
            max_dc_rd_atom: dc_reads.then_some(raw.max_dc_rd_atom),
            max_dc_init_rd_atom: dc_reads.then_some(raw.max_dc_init_rd_atom),
            out_of_order: has(sys::MLX5DV_CONTEXT_MASK_OOO_RECV_WRS).then_some(OutOfOrderCaps {
                max_rc: unordered.max_rc,
                max_uc: unordered.max_uc,
                max_ud: unordered.max_ud,
                max_dct: unordered.max_dct,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_counts_only_with_its_returned_bit() {
        let mut raw = sys::mlx5dv_context { num_lag_ports: 2, ..Default::default() };
        raw.max_dc_rd_atom = 16;
        raw.comp_mask = sys::MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS.into();
        let caps = Mlx5Caps::from_c(&raw);
        assert_eq!((caps.lag_ports, caps.max_dc_rd_atom, caps.compression), (Some(2), None, None));
    }

    #[test]
    fn unknown_flags_and_formats_are_kept() {
        let mut raw = sys::mlx5dv_context { flags: 1 << 40 | 1, ..Default::default() };
        raw.comp_mask = sys::MLX5DV_CONTEXT_MASK_CQE_COMPRESION.into();
        raw.cqe_comp_caps = sys::mlx5dv_cqe_comp_caps { max_num: 64, supported_format: 9 };
        let caps = Mlx5Caps::from_c(&raw);
        assert_eq!(caps.flags.to_string(), "CQE_V1 | 0x10000000000");
        let formats = caps.compression.unwrap().formats;
        assert_eq!(formats, [Compression::HASH, Compression::from_raw(8)]);
    }
}
