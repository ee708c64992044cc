//! Devices and contexts.

use crate::capability::Capability::{Guest, Iwarp, Sim};
use crate::fixture::*;
use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Device, Library};

test!(a_device_is_what_sysfs_says);
fn a_device_is_what_sysfs_says(env: &Env) -> Result {
    let ctx = env.open()?;
    let device = Device::find(ctx.name())?;
    assert!(Device::list()?.iter().any(|listed| listed.name() == ctx.name()));
    assert!(device.sysfs_path().ends_with(ctx.name()) && !device.as_raw().is_null());
    let guid = std::fs::read_to_string(device.sysfs_path().join("node_guid"))?;
    assert_eq!(
        (device.guid().to_string(), device.guid()),
        (guid.trim().into(), ctx.attr().node_guid)
    );
    assert_eq!(format!("{:016x}", u64::from(device.guid())), guid.trim().replace(':', ""));

    assert_eq!((device.is_iwarp(), device.is_simulated()), (env.has(Iwarp), env.has(Sim)));
    assert_eq!(device.board_id().as_deref() == Some("verbs-sim"), env.has(Sim));
    if env.has(Guest) {
        assert_eq!((device.pci_address(), device.driver(), device.numa_node()), (None, None, None));
    } else if env.has(Sim) {
        assert_eq!(device.pci_address().map(|address| address.split(':').count()), Some(3));
        assert!(device.driver().is_some() && device.numa_node().is_some());
    }
    Ok(())
}

test!(limits_are_those_that_ibv_devinfo_prints, StockPrograms);
fn limits_are_those_that_ibv_devinfo_prints(env: &Env) -> Result {
    let ctx = env.open()?;
    // A simulated device is this process's own, and the program gets another of its kind.
    let chosen = (!env.has(Sim)).then(|| format!("--ib-dev={}", ctx.name()));
    let report = env.stock("ibv_devinfo").arg("-v").args(chosen).succeed();
    let printed = |name: &str| {
        let line =
            report.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'));
        let value = line.unwrap_or_else(|| panic!("no {name} in {report}")).trim();
        value
            .strip_prefix("0x")
            .map_or_else(|| value.parse(), |hex| u64::from_str_radix(hex, 16))
            .unwrap()
    };
    let (device, port) = (ctx.attr(), ctx.query_port(1)?);
    macro_rules! compare {
        ($attr:ident: $($field:ident)*) => {$(
            assert_eq!(u64::from($attr.$field), printed(stringify!($field)), stringify!($field));
        )*};
    }
    compare!(device: vendor_id vendor_part_id hw_ver max_mr_size page_size_cap max_qp max_qp_wr max_sge
        max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_qp_init_rd_atom max_ah max_srq
        max_mw max_mcast_grp max_pkeys);
    compare!(port: max_msg_sz gid_tbl_len pkey_tbl_len port_cap_flags sm_lid);
    assert_eq!(u64::from(device.ports), printed("phys_port_cnt"));
    assert_eq!(device.caps.bits() & 0xffff_ffff, printed("device_cap_flags"));
    assert_eq!(u64::from(ctx.comp_vectors()), printed("num_comp_vectors"));
    Ok(())
}

test!(the_library_names_its_file_and_its_release);
fn the_library_names_its_file_and_its_release(env: &Env) -> Result {
    let library = Library::system()?;
    assert!(std::ptr::eq(library, env.open()?.device().library()));
    let path = library.path().unwrap().to_str().unwrap();
    assert!(std::fs::read_to_string("/proc/self/maps")?.contains(path), "{path} is not loaded");
    assert!(path.contains(&format!(".{}.", library.release().unwrap())));
    Ok(())
}

test!(an_unknown_name_is_answered_with_the_known_ones);
fn an_unknown_name_is_answered_with_the_known_ones(env: &Env) -> Result {
    let known = env.open()?;
    for name in ["nonesuch", "", "..", "a\0b"] {
        refused(Context::open(name), ErrorKind::NoDevice, &[known.name()]);
    }
    Ok(())
}

test!(the_first_device_is_one_with_an_active_port, Sim);
fn the_first_device_is_one_with_an_active_port(env: &Env) -> Result {
    let _second = env.another_sim(|builder| builder)?;
    env.sim().set_port_up(1, false);
    let ctx = Context::open_first()?;
    assert!(ctx.name() != env.sim().name() && ctx.default_port().is_ok());
    Ok(())
}

test!(a_context_equals_its_clones_and_closes_with_the_last_user);
fn a_context_equals_its_clones_and_closes_with_the_last_user(env: &Env) -> Result {
    let ctx = env.open()?;
    let (clone, other) = (ctx.clone(), ctx.device().open()?);
    assert!(ctx == clone && ctx.as_raw() == clone.as_raw());
    assert!(ctx != other && ctx.as_raw() != other.as_raw());
    other.close()?;

    let pd = ctx.alloc_pd()?;
    refused(clone.close(), ErrorKind::Busy, &["context"]);
    refused(ctx.close(), ErrorKind::Busy, &["context"]);
    pd.alloc_region(1, Access::empty())?.close()?;
    let ctx = pd.context().clone();
    pd.close()?;
    Ok(ctx.close()?)
}

test!(the_clock_runs_forward, Timestamps);
fn the_clock_runs_forward(env: &Env) -> Result {
    let ctx = env.open()?;
    let before = ctx.read_clock()?;
    crate::harness::eventually("the clock ticks", || ctx.read_clock().unwrap() > before);
    assert!(ctx.attr().clock_khz > 0);
    Ok(())
}

test!(a_device_without_a_clock_says_so, !Timestamps);
fn a_device_without_a_clock_says_so(env: &Env) -> Result {
    let ctx = env.open()?;
    let error = refused(ctx.read_clock(), ErrorKind::Unsupported, &[]);
    assert_eq!((error.verb(), error.device()), (Some("ibv_query_rt_values_ex"), Some(ctx.name())));
    assert_eq!(error.errno(), Some(libc::EOPNOTSUPP));
    for options in [CqOptions::new(1).timestamps(), CqOptions::new(1).wall_clock()] {
        refused(ctx.create_cq(options), ErrorKind::Unsupported, &["timestamps"]);
    }
    Ok(())
}

test!(threads_share_a_context_and_a_domain, Ud);
fn threads_share_a_context_and_a_domain(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let churn = || -> Result {
        for _ in 0..env.size(10, 2) {
            let mut pair = Pair::within(worker_on(env, &pd, 16)?, on_port(env, Ud::new()))?;
            ping(&mut pair.worker, pair.a, pair.b)?;
            pair.worker.close_qp(pair.a)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(churn))
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(pd.close()?)
}

test!(a_number_that_one_thread_frees_is_safe_for_another_to_take, Sim, Efa, !Memcheck);
fn a_number_that_one_thread_frees_is_safe_for_another_to_take(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(8)?;
    let spec = Ud::new().send_depth(2).recv_depth(2);
    let raw = || rdma_verbs::Qp::builder(&pd, spec.clone(), &cq).build();
    // Each way to destroy a queue pair outside `close_qp`.
    let churn = |way| -> Result {
        match way {
            0 => drop(raw()?),
            1 => raw()?.close()?,
            _ => _ = worker_on(env, &pd, 8)?.create_qp(spec.clone())?,
        }
        Ok(())
    };
    let (mut worker, spec) = (worker_on(env, &pd, 8)?, spec.clone());
    std::thread::scope(|scope| {
        let user = scope.spawn(move || -> Result {
            for _ in 0..300 {
                let qp = worker.create_qp(spec.clone())?;
                worker.connect(qp, &worker.endpoint(qp)?)?;
                ping(&mut worker, qp, qp)?;
                worker.close_qp(qp)?;
            }
            Ok(())
        });
        (0..3).cycle().take_while(|_| !user.is_finished()).try_for_each(churn)?;
        user.join().unwrap()
    })
}

test!(a_device_that_went_after_it_was_listed_is_gone, Sim);
fn a_device_that_went_after_it_was_listed_is_gone(env: &Env) -> Result {
    let device = Device::find(env.sim().name())?;
    env.sim().remove();
    crate::fixture::refused(device.open(), ErrorKind::DeviceGone, &[device.name(), "has gone"]);
    Ok(())
}
