//! libhbl has no data path, and its poll returns +95, which reads as 95 completions.

use super::rig::{self, Rig};
use super::standin;
use crate::capability::Capability::HblStandin;
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendWr, Wc};
use rdma_verbs::{AhAttr, Qp, QpState};
use std::fmt::Debug;

#[track_caller]
fn unsupported<T: Debug>(result: Result<T, impl Into<rdma_verbs::Error>>) {
    refused(result, ErrorKind::Unsupported, &["control path only"]);
}

fn nothing_moves_data(env: &Env, pd: &Pd, cq: impl CompletionQueue + 'static) -> Result {
    let calls = || env.has(HblStandin).then(standin::data_path_calls);
    let before = calls();
    unsupported(pd.alloc_buf(64));
    unsupported(pd.alloc_pool(2, 64));
    unsupported(pd.alloc_region(64, Access::REMOTE_WRITE));
    unsupported(pd.create_srq(&SrqOptions::new(1)));
    unsupported(pd.create_ah(&AhAttr::to_lid(1, 1)));
    // With room for 95, the count alone would not give it away.
    unsupported(cq.poll(&mut [Wc::default(); 128]));
    unsupported(cq.arm());
    let qp = Qp::builder(pd, Rc::new().port(rig::port_number(env)), &cq).build()?;
    qp.start()?;
    // SAFETY: the requests name no memory, and no poll or batch outlives its statement.
    unsafe {
        unsupported(cq.start_poll().map(drop));
        unsupported(qp.batch().map(drop));
        unsupported(qp.post_send(&mut [SendWr::send(1, &[])]));
        unsupported(qp.post_recv(&mut [RecvWr::new(2, &[])]));
    }
    drop(qp);
    unsupported(Worker::new(pd, cq));
    assert_eq!(calls(), before);
    Ok(())
}

test!(a_direct_context_refuses_it_without_calling_c, Hbl);
fn a_direct_context_refuses_it_without_calling_c(env: &Env) -> Result {
    let Rig { pd, cq, .. } = Rig::new(env)?;
    nothing_moves_data(env, &pd, cq)
}

test!(a_plain_context_refuses_it_without_calling_c, Hbl);
fn a_plain_context_refuses_it_without_calling_c(env: &Env) -> Result {
    let ctx = rig::device(env)?.open()?;
    nothing_moves_data(env, &ctx.alloc_pd()?, ctx.create_cq(128)?)
}

test!(a_plain_qp_does_not_pass_its_handle_off_as_its_number, Hbl);
fn a_plain_qp_does_not_pass_its_handle_off_as_its_number(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let plain = Qp::builder(&rig.pd, Rc::new().port(rig.port.number()), &rig.cq).build()?;
    refused(plain.endpoint(), ErrorKind::Unsupported, &["HblQp"]);
    plain.connect(&rig.started()?.endpoint()?)?;
    assert_eq!(plain.state()?, QpState::RTS);
    Ok(())
}

test!(the_first_device_is_one_that_moves_data, Hbl, Sim);
fn the_first_device_is_one_that_moves_data(env: &Env) -> Result {
    // Listed by name, the Gaudi comes first.
    let nics = verbs_sim::start("mlx5")?;
    rig::device(env)?;
    assert_eq!(Context::open_first()?.name(), nics[0].name());
    Ok(())
}
