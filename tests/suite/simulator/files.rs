//! The device nodes and sysfs, as programs find them.

use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::prelude::*;
use std::fs;
use verbs_sim::{Gid, GidKind};

fn shell(env: &Env, devices: &str, script: &str) -> String {
    env.command("sh").env("VERBS_SIM", devices).args(["-ec", script]).succeed()
}

test!(any_program_finds_the_nodes_and_the_kernels_sysfs, Sim, Mlx5, !Memcheck, !Direct, !Emulated);
fn any_program_finds_the_nodes_and_the_kernels_sysfs(env: &Env) {
    let devices = "mlx5:link=roce:pci=7-10-01.0/7-11-00.0:numa=1,efa,gpu:pci=7-10-02.0";
    let nic = "/sys/devices/pci0007:10/0007:10:01.0/0007:11:00.0";
    for (script, expected) in [
        ("ls /dev/infiniband", "rdma_cm uverbs1000 uverbs1001"),
        ("stat -c %F /dev/infiniband/uverbs1000", "character special file"),
        ("f=/dev/infiniband/uverbs1000; test -r $f -a -w $f -a ! -e ${f}0; echo yes", "yes"),
        ("ls /sys/class/infiniband", "efa_0 mlx5_0"),
        ("cd /sys/class/infiniband_verbs; cat abi_version uverbs1001/ibdev", "6 efa_0"),
        ("cat /sys/class/misc/rdma_cm/abi_version", "4"),
        (
            "readlink /sys/class/infiniband/mlx5_0/device/driver",
            "../../../../bus/pci/drivers/mlx5_core",
        ),
        ("realpath /sys/class/infiniband/mlx5_0", &format!("{nic}/infiniband/mlx5_0")),
        (&format!("cat {nic}/vendor {nic}/numa_node; ls {nic}/net"), "0x15b3 1 lo"),
        ("cat /sys/bus/pci/devices/0007:10:02.0/class", "0x030200"),
        ("cat /sys/class/pci_bus/0007:10/../../0007:10:02.0/vendor", "0x10de"),
        (
            "cd /sys/class/infiniband/mlx5_0/ports/1; cat gid_attrs/*/[23] gids/254 state rate",
            "lo lo IB/RoCE v1 RoCE v2 0000:0000:0000:0000:0000:0000:0000:0000 4: ACTIVE \
             400 Gb/sec (4X NDR)",
        ),
    ] {
        let output = shell(env, devices, script);
        assert_eq!(output.lines().collect::<Vec<_>>().join(" "), expected, "{script}");
    }
}

test!(the_hosts_other_files_stay_as_they_are, Sim, Mlx5, !Memcheck, !Direct, !Emulated);
fn the_hosts_other_files_stay_as_they_are(env: &Env) {
    let script = "ls /sys/class /sys/devices; cat /sys/bus/pci/devices/*/vendor || true";
    assert_eq!(shell(env, "mlx5", script), shell(env, "", script));
}

test!(sysfs_follows_the_faults, Sim, Roce, Mlx5);
fn sysfs_follows_the_faults(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.interface("lo"))?;
    let ctx = Context::open(nic.name())?;
    let port = ctx.device().sysfs_path().join("ports/1");
    let read =
        |name: &str| fs::read_to_string(port.join(name)).ok().map(|text| text.trim().to_owned());
    assert_eq!(ctx.gid_netdev(&ctx.default_gid(1)?).as_deref(), Some("lo"));

    nic.set_port_up(1, false);
    nic.set_gid(1, 3, None);
    nic.set_gid(1, 9, Some(Gid::new("2001:db8::1".parse()?, GidKind::RoceV2)));
    assert_eq!(read("state").as_deref(), Some("1: DOWN"));
    assert_eq!([read("gid_attrs/types/3"), read("gid_attrs/ndevs/3")], [None, None]);
    assert_eq!(read("gid_attrs/types/9").as_deref(), Some("RoCE v2"));
    assert_eq!(read("gids/9").as_deref(), Some("2001:0db8:0000:0000:0000:0000:0000:0001"));

    let function = ctx.device().sysfs_path().join("device").canonicalize()?;
    nic.remove();
    assert!(!function.exists() && !port.exists());
    Ok(())
}
