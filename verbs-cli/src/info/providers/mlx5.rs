//! The capabilities that libmlx5 reports. What it leaves out is `null`.

use rdma_verbs::mlx5::{Mlx5Caps, Mlx5Context, OpenFlags};
use rdma_verbs::{Context, Device, Result};

use super::Provider;
use crate::info::section::{Section, Value};

pub struct Mlx5;

impl Provider for Mlx5 {
    fn key(&self) -> &'static str {
        "mlx5"
    }

    fn drives(&self, device: &Device) -> bool {
        Mlx5Context::is_supported(device)
    }

    fn open(&self, device: &Device) -> Result<(Context, Section)> {
        let context = Mlx5Context::open_with(device, OpenFlags::empty())?;
        let section = describe(context.caps());
        Ok((context.into(), section))
    }
}

fn describe(caps: &Mlx5Caps) -> Section {
    let mask = |bits: Option<u32>| bits.map(|bits| Value::Hex(bits.into()));
    let compression = caps.compression.as_ref().map(|packing| {
        let formats = packing.formats.iter().map(ToString::to_string).collect();
        Section::new()
            .with("max_entries", packing.max_entries)
            .with("formats", Value::Words(formats))
    });
    let striding_rq = caps.striding_rq.map(|limits| {
        Section::new()
            .with("min_log_stride_size", limits.min_log_stride_size)
            .with("max_log_stride_size", limits.max_log_stride_size)
            .with("min_log_strides", limits.min_log_strides)
            .with("max_log_strides", limits.max_log_strides)
    });
    let dci_streams = caps.dci_streams.map(|limits| {
        Section::new()
            .with("max_log_concurrent", limits.max_log_concurrent)
            .with("max_log_errored", limits.max_log_errored)
    });
    let out_of_order = caps.out_of_order.map(|depths| {
        Section::new()
            .with("max_rc", depths.max_rc)
            .with("max_uc", depths.max_uc)
            .with("max_ud", depths.max_ud)
            .with("max_dct", depths.max_dct)
    });
    let section = Section::new()
        .flags("flags", caps.flags)
        .with("lag_ports", caps.lag_ports)
        .with("max_dynamic_bfregs", caps.max_dynamic_bfregs)
        .with("max_clock_info_age_ns", caps.max_clock_info_age.map(|age| age.as_nanos() as u64))
        .with("max_memcpy_len", caps.max_memcpy_len.map(|len| len as u64))
        .with("max_dc_rd_atom", caps.max_dc_rd_atom)
        .with("max_dc_init_rd_atom", caps.max_dc_init_rd_atom)
        .with("sw_parsing_offloads", mask(caps.sw_parsing_offloads))
        .with("tunnel_offloads", mask(caps.tunnel_offloads));
    match caps.dc_odp {
        Some(ops) => section.flags("dc_odp", ops),
        None => section.with("dc_odp", Value::Unknown),
    }
    .with("compression", compression)
    .with("dci_streams", dci_streams)
    .with("striding_rq", striding_rq)
    .with("out_of_order", out_of_order)
}
