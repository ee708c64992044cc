//! Finds out what a row can do. This runs once for each row, in a process of its own.

use crate::capability::Capability as Has;
use crate::fixture::{Pair, on_port, ping};
use crate::harness::{Env, Result};
use rdma_verbs::prelude::*;
use rdma_verbs::sys::{ibv_cq_ex, ibv_qp_ex};
use rdma_verbs::{AtomicCap, DmaBuf, Library, LinkLayer, Qp, QpSpec, SendOps};
use std::os::fd::AsFd;

/// Each capability, and whether the row has it.
pub fn probe(env: &Env) -> Result<Vec<(Has, bool)>> {
    let plan = env.plan();
    let hbl = plan.hbl_standin || env.device().is_some_and(|name| name.starts_with("hbl"));
    let mut found = vec![
        (Has::Sim, plan.simulate.is_some()),
        (Has::Guest, plan.guest),
        (Has::Memcheck, plan.memcheck),
        (Has::Emulated, std::env::var_os("QEMU_LD_PREFIX").is_some()),
        (Has::Direct, plan.direct && bypasses_the_library(env)?),
        (Has::HblStandin, plan.hbl_standin),
        (Has::StockPrograms, env.stock("ibv_devices").output().is_ok()),
        (Has::IpAddress, !plan.addresses.is_empty()),
        (Has::Hbl, hbl),
        (Has::HblModel, plan.hbl_standin || hbl && plan.simulate.is_some()),
    ];
    // Gaudi has no data path, and Intel's library lists its devices apart from libibverbs.
    if !hbl {
        found.extend(probe_device(env)?);
    }
    Ok(found)
}

fn probe_device(env: &Env) -> Result<Vec<(Has, bool)>> {
    let ctx = env.open()?;
    let (attr, pd, cq) = (ctx.attr(), ctx.alloc_pd()?, ctx.create_cq(64)?);
    let link = env.port().map_or_else(|| ctx.default_port(), |p| ctx.query_port(p))?.link_layer;
    let (iwarp, driver) = (ctx.device().is_iwarp(), ctx.device().driver());
    let qp = |spec: QpSpec| supported(Qp::builder(&pd, spec, &cq).build());
    let (rc, uc, ud) = (qp(Rc::new().into())?, qp(Uc::new().into())?, qp(Ud::new().into())?);
    #[cfg(feature = "efa")]
    let reliable = qp(rdma_verbs::efa::reliable(&ctx))?.filter(|_| !iwarp);
    #[cfg(not(feature = "efa"))]
    let reliable = qp(Rc::new().into())?.filter(|_| !iwarp);
    let rdma = SendOps::READ | SendOps::WRITE | SendOps::WRITE_WITH_IMM;
    let release = Library::system()?.release();
    let file = tempfile::tempfile()?;
    file.set_len(4096)?;
    let part = DmaBuf::new(file.as_fd(), 0, 4096);

    Ok(vec![
        (Has::RdmaCore65, release >= Some(65)),
        (Has::Mlx5, driver.is_some_and(|name| name.starts_with("mlx5"))),
        (Has::Efa, attr.vendor_id == 0x1d0f),
        (Has::Rxe, ctx.name().starts_with("rxe")),
        (Has::Infiniband, link == LinkLayer::INFINIBAND),
        (Has::Roce, link == LinkLayer::ETHERNET && !iwarp),
        (Has::Iwarp, iwarp),
        (Has::Rc, rc.is_some() && !iwarp),
        (Has::Uc, uc.is_some()),
        (Has::Ud, ud.is_some()),
        (Has::Reliable, reliable.is_some()),
        (Has::Rdma, reliable.is_some_and(|qp| qp.caps().ops.contains(rdma))),
        (Has::Srq, supported(pd.create_srq(&SrqOptions::new(1)))?.is_some()),
        (Has::Atomics, attr.atomic_cap != AtomicCap::NONE),
        (Has::ExtendedCq, cq.is_extended()),
        (Has::ExtendedQp, rc.iter().chain(&ud).any(Qp::is_extended)),
        (Has::Timestamps, supported(ctx.create_cq(CqOptions::new(1).timestamps()))?.is_some()),
        (Has::ParentDomains, supported(ParentDomain::builder(&pd).build())?.is_some()),
        (Has::ThreadDomains, supported(ctx.alloc_td())?.is_some()),
        (Has::Counters, supported(ctx.comp_cntr_caps())?.is_some()),
        (Has::OnDemandPaging, attr.on_demand_paging),
        (Has::DmaBuf, Region::from_dma_buf(&pd, part, Access::LOCAL_WRITE).is_ok()),
    ])
}

/// Whether the fixture's workers move a message without libmlx5, which would leave the ids of the
/// last request and the last completion in its public structs.
fn bypasses_the_library(env: &Env) -> Result<bool> {
    // What the row's reliable transport is has yet to be found out.
    let Pair { mut worker, a, b, .. } = Pair::of(env, on_port(env, Ud::new()))?;
    ping(&mut worker, a, b)?;
    let (qp, cq) = (worker.qp_as_raw(a)?, worker.cq_as_raw());
    // SAFETY: both are extended on mlx5 and EFA, and the worker keeps them alive.
    Ok(unsafe { (*qp.cast::<ibv_qp_ex>()).wr_id == 0 && (*cq.cast::<ibv_cq_ex>()).wr_id == 0 })
}

/// `None` if the library calls it unsupported. Any other error is a fault, and fails the row.
fn supported<T>(result: rdma_verbs::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        result => Ok(Some(result?)),
    }
}
