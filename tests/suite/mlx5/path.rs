//! A queue pair's UDP source port, and its port of a bond.

use super::{c, raw_pair};
use crate::fixture::{Pair, ping, refused, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::{Qp, QpAttr, QpSpec, QpState};
use std::ffi::{c_int, c_void};
use verbs_sim::{Builder, Device, Link};

/// A RoCE device, with a domain on it.
fn roce(env: &Env, adjust: impl FnOnce(Builder) -> Builder) -> Result<(Device, Pd)> {
    let nic = env.another_sim(|nic| adjust(nic.link(Link::Roce)))?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    Ok((nic, pd))
}

fn new_qp(pd: &Pd, spec: impl Into<QpSpec>) -> Result<Qp> {
    Ok(Qp::builder(pd, spec, &pd.context().create_cq(8)?).build()?)
}

/// An RC queue pair that is connected to itself.
fn in_rts(pd: &Pd) -> Result<Qp> {
    let qp = new_qp(pd, Rc::new())?;
    qp.connect(&qp.endpoint()?)?;
    Ok(qp)
}

test!(a_workers_queue_pair_changes_its_path_and_goes_on, Sim, Mlx5);
fn a_workers_queue_pair_changes_its_path_and_goes_on(env: &Env) -> Result {
    let (_nic, pd) = roce(env, |nic| nic.lag(2))?;
    let spec = Rc::new().flow_label(0x4321).into();
    let Pair { mut worker, a, b, .. } = Pair::within(worker_on(env, &pd, 16)?, spec)?;
    let seen = |worker: &Worker, qp| -> Result<_> {
        let path = QpPath::in_worker(worker, qp)?;
        let lag = path.lag_port()?;
        Ok((path.udp_source_port()?, lag.configured, lag.active))
    };
    assert_eq!(
        [seen(&worker, a)?, seen(&worker, b)?],
        [(0xc320, 1, Some(1)), (0xc320, 2, Some(2))]
    );
    ping(&mut worker, a, b)?;

    QpPath::in_worker(&worker, a)?.set_udp_source_port(65535)?;
    QpPath::in_worker(&worker, a)?.set_lag_port(2)?;
    assert_eq!([seen(&worker, a)?, seen(&worker, b)?], [(65535, 2, Some(2)), (0xc320, 2, Some(2))]);
    ping(&mut worker, a, b)?;
    worker.close_qp(a)?;
    refused(QpPath::in_worker(&worker, a), ErrorKind::UnknownId, &[]);
    Ok(())
}

test!(a_port_out_of_range_is_refused_and_changes_nothing, Sim, Mlx5);
fn a_port_out_of_range_is_refused_and_changes_nothing(env: &Env) -> Result {
    let (_nic, pd) = roce(env, |nic| nic.lag(2))?;
    let (_, qp) = raw_pair(env, &pd, &pd.context().create_cq(8)?, Uc::new())?;
    let path = QpPath::of(&qp)?;
    path.set_udp_source_port(49152)?;
    refused(path.set_udp_source_port(49151), ErrorKind::InvalidInput, &["49152 to 65535"]);
    for port in [0, 3, 17] {
        refused(path.set_lag_port(port), ErrorKind::InvalidInput, &["LAG port", "1 to 2"]);
    }
    assert_eq!((path.udp_source_port()?, path.lag_port()?.configured), (49152, 2));
    Ok(())
}

test!(a_path_changes_only_in_rts, Sim, Mlx5);
fn a_path_changes_only_in_rts(env: &Env) -> Result {
    let (nic, pd) = roce(env, |nic| nic.lag(2))?;
    let (qp, kind) = (new_qp(&pd, Rc::new())?, ErrorKind::InvalidState);
    let path = QpPath::of(&qp)?;
    let cannot_change = |state: QpState| {
        let words = ["only in RTS", &format!("is in {state}")];
        refused(path.set_udp_source_port(50_000), kind, &words);
        refused(path.set_lag_port(1), kind, &words);
    };
    cannot_change(QpState::RESET);
    refused(path.lag_port(), kind, &["from INIT on"]);
    qp.start()?;
    cannot_change(QpState::INIT);
    refused(path.udp_source_port(), kind, &["from RTR on"]);
    assert_eq!(path.lag_port()?.configured, 1);
    qp.connect(&qp.endpoint()?)?;
    // libmlx5 still takes it to be in RTS.
    nic.fail_qp(qp.qp_num());
    cannot_change(QpState::ERROR);
    qp.modify(&QpAttr::to(QpState::RESET))?;
    refused(path.udp_source_port(), kind, &["from RTR on"]);
    Ok(())
}

test!(every_port_of_a_larger_bond_can_be_read_and_left, Sim, Mlx5);
fn every_port_of_a_larger_bond_can_be_read_and_left(env: &Env) -> Result {
    let (_nic, pd) = roce(env, |nic| nic.lag(4))?;
    assert_eq!(Mlx5Context::try_from(pd.context().clone())?.caps().lag_ports, Some(4));
    let qp = in_rts(&pd)?;
    let path = QpPath::of(&qp)?;
    for (port, active) in [(3, None), (4, None), (2, Some(2))] {
        path.set_lag_port(port)?;
        assert_eq!((path.lag_port()?.configured, path.lag_port()?.active), (port, active));
    }
    Ok(())
}

test!(each_transport_has_the_controls_that_it_can_use, Sim, Mlx5);
fn each_transport_has_the_controls_that_it_can_use(env: &Env) -> Result {
    let (_nic, pd) = roce(env, |nic| nic.lag(2))?;
    let mut worker = worker_on(env, &pd, 16)?;
    for spec in [QpSpec::from(Ud::new()), Dci::new().into()] {
        let qp = worker.create_qp(spec)?;
        let path = QpPath::in_worker(&worker, qp)?;
        refused(path.set_udp_source_port(50_000), ErrorKind::Unsupported, &["only RC and UC"]);
        refused(path.udp_source_port(), ErrorKind::Unsupported, &["only RC and UC"]);
        let other = 3 - path.lag_port()?.configured;
        path.set_lag_port(other)?;
        assert_eq!(path.lag_port()?.configured, other);
    }
    let srq = worker.create_srq(&SrqOptions::new(4))?;
    let target = worker.create_qp(Dct::new(1).srq(srq))?;
    refused(QpPath::in_worker(&worker, target)?.lag_port(), ErrorKind::Unsupported, &["DC target"]);
    Ok(())
}

test!(what_a_device_lacks_is_named, Sim, Mlx5);
fn what_a_device_lacks_is_named(env: &Env) -> Result {
    type Adjust = fn(Builder) -> Builder;
    let cases: [(Adjust, &str, bool); 3] = [
        (|nic| nic.link(Link::InfiniBand), "InfiniBand", false),
        (|nic| nic.profile("connectx-4"), "firmware cannot change", true),
        (|nic| nic.devx(false).lag(2), "DEVX", false),
    ];
    for (adjust, reason, can_read) in cases {
        let (_nic, pd) = roce(env, adjust)?;
        let (qp, kind) = (in_rts(&pd)?, ErrorKind::Unsupported);
        let path = QpPath::of(&qp)?;
        refused(path.set_udp_source_port(50_000), kind, &[reason]);
        match can_read {
            true => assert!(path.udp_source_port()? >= 0xc000),
            false => drop(refused(path.udp_source_port(), kind, &[reason])),
        }
        refused(path.lag_port(), kind, &["no bond"]);
        refused(path.set_lag_port(1), kind, &["no bond"]);
    }
    Ok(())
}

test!(a_context_that_was_refused_devx_cannot_read_a_path, Sim, Mlx5);
fn a_context_that_was_refused_devx_cannot_read_a_path(env: &Env) -> Result {
    let (nic, _) = roce(env, |nic| nic)?;
    nic.fail_next("get_context", libc::EPERM);
    let qp = in_rts(&Context::open(nic.name())?.alloc_pd()?)?;
    let port = QpPath::of(&qp)?.udp_source_port();
    let error = refused(port, ErrorKind::Unsupported, &["not granted", "OpenFlags::DEVX"]);
    assert!(!error.to_string().contains("takes this opcode"), "{error}");
    Ok(())
}

// Why `QpPath` checks the state and the range itself.
test!(libmlx5_gives_one_errno_for_every_refusal_and_cuts_a_lag_port, Sim, Mlx5);
fn libmlx5_gives_one_errno_for_every_refusal_and_cuts_a_lag_port(env: &Env) -> Result {
    // The errnos of a query of the LAG port, a change of it, and a change of the UDP source port.
    let errnos = |qp: &Qp, lag_port: u8| {
        let (qp, mut configured, mut active) = (qp.as_raw(), 0, 0);
        // SAFETY: these are their types, the queue pair is live, and the results are locals.
        unsafe {
            [
                c!(mlx5dv_query_qp_lag_port(qp => *mut c_void, &raw mut configured => *mut u8, &raw mut active => *mut u8) -> c_int),
                c!(mlx5dv_modify_qp_lag_port(qp => *mut c_void, lag_port => u8) -> c_int),
                c!(mlx5dv_modify_qp_udp_sport(qp => *mut c_void, 50_000 => u16) -> c_int),
            ]
        }
    };
    let ((_bond, pd), no) = (roce(env, |nic| nic.lag(2))?, libc::EOPNOTSUPP);
    let qp = new_qp(&pd, Rc::new())?;
    assert_eq!(errnos(&qp, 2), [no; 3]);
    qp.start()?;
    assert_eq!(errnos(&qp, 2), [0, no, no]);
    qp.connect(&qp.endpoint()?)?;
    for (asked, given) in [(2, 2), (17, 1)] {
        assert_eq!((errnos(&qp, asked), QpPath::of(&qp)?.lag_port()?.configured), ([0; 3], given));
    }
    let (_old, pd) = roce(env, |nic| nic.profile("connectx-4"))?;
    assert_eq!(errnos(&in_rts(&pd)?, 1), [no; 3]);
    Ok(())
}
