//! A machine with several NICs: PCI, NUMA and partitions.

use super::worker_at;
use crate::fixture::{Pair, Reports, connect_across, ping, reliable};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, WcStatus};
use std::path::{Path, PathBuf};
use std::time::Duration;
use verbs_sim::{Builder, Device, PciDevice};

const SWITCH: &str = "0001:10:01.0/0001:11:00.0";

fn function_of(nic: &Device) -> Result<PathBuf> {
    Ok(Context::open(nic.name())?.device().sysfs_path().join("device").canonicalize()?)
}

fn shared_bridges(a: &Path, b: &Path) -> usize {
    let shared = a.iter().zip(b).take_while(|(a, b)| a == b);
    shared.filter(|(name, _)| name.to_string_lossy().starts_with("0001:")).count()
}

test!(nics_and_gpus_sit_under_their_switches, Sim, Reliable);
fn nics_and_gpus_sit_under_their_switches(env: &Env) -> Result {
    let gpu = PciDevice::gpu(&format!("{SWITCH}/0001:12:00.0/0001:13:00.0")).build()?;
    let near = env.another_sim(|nic| nic.pci(&format!("{SWITCH}/0001:12:01.0/0001:14:00.0")))?;
    let far = env.another_sim(|nic| nic.pci("0001:90:01.0/0001:91:00.0").numa_node(1))?;
    for (nic, address, node, bridges) in
        [(&near, "0001:14:00.0", 0, 2), (&far, "0001:91:00.0", 1, 0)]
    {
        let device = Context::open(nic.name())?.device().clone();
        assert_eq!(
            (device.pci_address().as_deref(), device.numa_node()),
            (Some(address), Some(node))
        );
        assert_eq!(shared_bridges(&function_of(nic)?, gpu.sysfs_path()), bridges);
    }
    let root = gpu.sysfs_path().ancestors().nth(6).expect("a tree").to_owned();
    let by_address = root.join("bus/pci/devices").join(gpu.address());
    assert_eq!(by_address.canonicalize()?, gpu.sysfs_path());
    assert_eq!(std::fs::read_to_string(by_address.join("class"))?, "0x030200\n");

    // A bridge goes with the last function below it.
    let bridges = ["0001:12:00.0", "0001:11:00.0"].map(|name| by_address.with_file_name(name));
    drop(gpu);
    assert_eq!(bridges.each_ref().map(|link| link.is_symlink()), [false, true]);
    drop(near);
    assert!(!bridges[1].is_symlink() && !root.join("devices/pci0001:10").exists());
    Ok(())
}

test!(a_machine_that_cannot_be_is_refused_with_the_cause, Sim, Mlx5, Infiniband);
fn a_machine_that_cannot_be_is_refused_with_the_cause(env: &Env) -> Result {
    let _first = env.another_sim(|nic| nic.pci(SWITCH))?;
    for (path, cause) in [
        (SWITCH, "0001:11:00.0 is taken"),
        ("0001:10:01.0", "0001:10:01.0 is taken"),
        (&format!("{SWITCH}/0001:12:00.0"), "0001:11:00.0 is taken"),
        ("0001:10:02.0/0001:11:01.0", "bus 0001:11 is already below 0001:10:01.0"),
        ("0001:10:01.0/0001:12:00.0", "already leads to the bus 0001:11"),
        ("gpu0", "`gpu0` is no PCI address"),
    ] {
        let nic = env.another_sim(|nic| nic.pci(path)).unwrap_err().to_string();
        let gpu = PciDevice::gpu(path).build().unwrap_err().to_string();
        assert!(nic.contains(cause) && gpu == nic, "{path}: {nic}");
    }
    for (text, cause) in [
        ("mlx5:pci=0000:3b:00.0", "hyphens for colons"),
        ("mlx5:pkeys=10000", "`pkeys=10000`"),
        ("mlx5:link=roce:pkeys=ffff", "on InfiniBand alone"),
        ("mlx5:interface=../x", "\"../x\""),
        ("efa:interface=lo", "of mlx5 alone"),
        ("mlx5:cm-timeout=3600001", "at most an hour"),
    ] {
        let error = text.parse::<Builder>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
    assert!(PciDevice::gpu("01:00.0").driver("../x").build().is_err());
    Ok(())
}

test!(only_a_partitions_members_reach_each_other, Sim, Mlx5, Infiniband);
fn only_a_partitions_members_reach_each_other(env: &Env) -> Result {
    let a = env.another_sim(|nic| nic.pkeys(&[0x7fff, 0x0001, 0x8002, 0]))?;
    let b = env.another_sim(|nic| nic.pkeys(&[0x7fff, 0x8001, 0x8003, 0]))?;
    let (mut near, mut far) = (worker_at(env, &a)?, worker_at(env, &b)?);
    assert_eq!(near.context().query_port(1)?.pkey_tbl_len, 4);
    assert_eq!(near.context().query_pkey(1, 2)?, 0x8002);
    let spec = |slot| Rc::new().pkey_index(slot).ack_timeout(Duration::from_millis(1)).retries(1);
    let mut outcome = |slot| -> Result<_> {
        let (qp, _) = connect_across(&mut near, &mut far, spec(slot).into())?;
        assert_eq!(near.query_qp(qp)?.pkey_index, Some(slot));
        let target = far.pd().alloc_region(1, Access::REMOTE_WRITE)?;
        near.post(qp, Op::write(near.pd().buf_from(b"x")?, target.remote()), 0)?;
        Ok(near.report()?.result().map_err(|failure| failure.status()))
    };
    let lost = Err(WcStatus::RETRY_EXC_ERR);
    assert_eq!([outcome(0)?, outcome(1)?, outcome(2)?, outcome(3)?], [lost, Ok(()), lost, lost]);
    assert!(outcome(4).is_err());

    a.set_pkey(1, 2, 0x8003);
    assert_eq!(outcome(2)?, Ok(()));
    assert_eq!(near.context().query_pkey(1, 2)?, 0x8003);
    assert_eq!(near.context().poll_event()?, Some(AsyncEvent::PkeyChanged(1)));
    Ok(())
}

test!(a_device_without_blueflame_carries_traffic, Sim, Mlx5);
fn a_device_without_blueflame_carries_traffic(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.profile("no-blueflame"))?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker_at(env, &nic)?, reliable(env))?;
    (0..4).try_for_each(|_| ping(&mut worker, a, b))?;
    // Before release 60, libmlx5 wants a BlueFlame page for each thread domain.
    let has_domains = rdma_verbs::Library::system()?.release() >= Some(60);
    assert_eq!(worker.context().alloc_td().is_ok(), has_domains);
    Ok(())
}

#[cfg(all(feature = "mlx5", target_arch = "x86_64"))]
test!(the_direct_path_needs_a_thread_domain_only_with_blueflame, Sim, Mlx5, !RdmaCore65);
#[cfg(all(feature = "mlx5", target_arch = "x86_64"))]
fn the_direct_path_needs_a_thread_domain_only_with_blueflame(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
    let nic = env.another_sim(|nic| nic.profile("no-blueflame"))?;
    let context = Context::open(nic.name())?;
    let cq = Mlx5Cq::new(&context, Mlx5CqOptions::new(64).direct())?;
    let Pair { mut worker, a, b, .. } =
        Pair::within(Worker::new(&context.alloc_pd()?, cq)?, reliable(env))?;
    (0..4).try_for_each(|_| ping(&mut worker, a, b))?;
    if rdma_verbs::Library::system()?.release() >= Some(60) {
        return Ok(());
    }
    crate::fixture::refused(context.alloc_td(), ErrorKind::Unsupported, &["write combining"]);

    let (context, pd) =
        env.open().and_then(|context| Ok((context.clone(), context.alloc_pd()?)))?;
    let cq = Mlx5Cq::new(&context, Mlx5CqOptions::new(64).direct())?;
    env.sim().fail_command(1, libc::EOPNOTSUPP);
    let created = Worker::new(&pd, cq)?.create_qp(reliable(env));
    crate::fixture::refused(created, ErrorKind::Unsupported, &["needs a thread domain"]);
    Ok(())
}
