//! AWS EFA.

use rdma_verbs::efa::EfaContext;
use rdma_verbs::{Context, Device, Result};

use super::{Provider, Section};

pub struct Efa;

impl Provider for Efa {
    fn key(&self) -> &'static str {
        "efa"
    }

    fn drives(&self, device: &Device) -> bool {
        EfaContext::is_supported(device)
    }

    fn open(&self, device: &Device) -> Result<(Context, Section)> {
        let efa = EfaContext::try_from(device.open()?)?;
        let caps = efa.caps();
        let counters = efa.comp_cntr_caps().ok().map(|counters| {
            Section::new()
                .with("max_counters", counters.max_counters)
                .with("max_value", counters.max_value)
                .flags("ops", counters.ops)
        });
        let section = Section::new()
            .flags("flags", caps.flags)
            .with("max_sq_wr", caps.max_sq_wr)
            .with("max_rq_wr", caps.max_rq_wr)
            .with("max_sq_sge", caps.max_sq_sge)
            .with("max_rq_sge", caps.max_rq_sge)
            .with("inline_buf_size", caps.inline_buf_size)
            .with("inline_buf_size_ex", caps.inline_buf_size_ex)
            .with("max_rdma_size", caps.max_rdma_size)
            .with("counters", counters);
        Ok((efa.into(), section))
    }
}
