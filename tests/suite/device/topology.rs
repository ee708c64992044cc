//! The distance from a device to a PCI function.

use crate::fixture::{refused, rename_in_sysfs};
use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::topology::{self, Distance, PciAddress};
use rdma_verbs::{Device, ErrorKind};
use serde_json::{Value, json};
use verbs_sim::PciDevice;

const SWITCH: &str = "1-10-01.0/1-11-00.0";

test!(devices_are_ranked_by_what_lies_between_them_and_a_gpu, Sim, !Hbl, !Direct);
fn devices_are_ranked_by_what_lies_between_them_and_a_gpu(env: &Env) -> Result {
    let gpu = PciDevice::gpu(&format!("{SWITCH}/1-12-00.0/1-13-00.0")).numa_node(2).build()?;
    let below = format!("{SWITCH}/1-12-03.0/1-20-00.0");
    // The farthest is made first, so that the order of the names is no help.
    let mut nics = Vec::new();
    for (path, node, rank, distance) in [
        ("1-90-01.0/1-91-00.0".into(), 3, 8, Distance::Sys),
        ("1-50-01.0".into(), 2, 6, Distance::Node),
        ("1-10-02.0/1-40-00.0".into(), 2, 5, Distance::Phb),
        (format!("{below}/1-21-00.0/1-22-00.0/1-23-00.0/1-24-00.0"), 2, 4, Distance::Pxb),
        (format!("{below}/1-21-01.0/1-30-00.0"), 2, 3, Distance::Pxb),
        (format!("{SWITCH}/1-12-01.0/1-14-00.0"), 2, 0, Distance::Pix),
        (format!("{SWITCH}/1-12-01.0/1-14-00.1"), 2, 2, Distance::Pix),
        (format!("{SWITCH}/1-12-02.0/1-15-00.0"), 2, 1, Distance::Pix),
    ] {
        nics.push((env.another_sim(|nic| nic.pci(&path).numa_node(node))?, rank, distance));
    }
    let address: PciAddress = "00000001:13:00.0".parse()?;
    let ranked = topology::by_distance(address)?;
    assert_eq!(ranked.len(), nics.len() + 1);
    for (nic, rank, distance) in &nics {
        let (device, found) = &ranked[*rank];
        assert_eq!((device.name(), found), (nic.name(), distance), "{ranked:?}");
        assert_eq!(device.distance_to(address)?, *distance);
        assert_eq!(device.pci_function().map(|it| it.to_string()), device.pci_address());
    }
    let nearest = topology::nearest(address)?;
    assert!(nearest.iter().map(Device::name).eq(ranked[..3].iter().map(|(it, _)| it.name())));

    let [found] = &topology::accelerators()?[..] else { panic!("not one accelerator") };
    assert_eq!((found.address, found.numa_node), (address, Some(2)));
    assert_eq!((found.vendor_id, found.driver.as_deref()), (0x10de, Some("nvidia")));
    drop(gpu);
    refused(topology::nearest(address), ErrorKind::NoDevice, &["0001:13:00.0"]);
    Ok(())
}

test!(a_renamed_device_keeps_its_place_and_a_hidden_bus_leaves_every_device, Sim, !Hbl, !Direct);
fn a_renamed_device_keeps_its_place_and_a_hidden_bus_leaves_every_device(env: &Env) -> Result {
    let device = env.open()?.device().clone();
    let own = device.pci_function().expect("a simulated device is on PCI");
    rename_in_sysfs(&device, "renamed")?;
    assert_eq!(device.distance_to(own)?, Distance::Pix);

    let root = device.sysfs_path().ancestors().nth(3).expect("a tree");
    std::fs::rename(root.join("bus"), root.join("hidden"))?;
    assert_eq!(device.distance_to(own)?, Distance::Unknown);
    assert_eq!((topology::nearest(own)?.len(), topology::accelerators()?.len()), (1, 0));
    Ok(())
}

test!(a_software_device_is_at_no_known_distance, Guest);
fn a_software_device_is_at_no_known_distance(env: &Env) -> Result {
    let (device, host_bridge) = (env.open()?.device().clone(), "00:00.0".parse()?);
    assert_eq!(device.pci_function(), None);
    assert_eq!(device.distance_to(host_bridge)?, Distance::Unknown);
    assert!(topology::nearest(host_bridge)?.iter().any(|near| near.name() == device.name()));
    Ok(())
}

test!(
    info_shows_the_nics_near_each_gpu_also_when_preloaded,
    Sim,
    Infiniband,
    !Memcheck,
    !Direct,
    !Emulated
);
fn info_shows_the_nics_near_each_gpu_also_when_preloaded(env: &Env) -> Result {
    let machine = format!(
        "mlx5:pci=1-90-01.0:numa=1,efa:pci={SWITCH}/1-12-01.0/1-14-00.0,\
         gpu:pci={SWITCH}/1-12-00.0/1-13-00.0"
    );
    let program = env.verbs().get_program().to_owned();
    let verbs = || {
        let mut verbs = std::process::Command::new(&program);
        verbs.env("XDG_CACHE_HOME", env.scratch()).args(["--sim", &machine]);
        verbs
    };
    let expected = json!([{
        "pci_address": "0001:13:00.0", "vendor_id": 0x10de, "device_id": 0x2330, "driver": "nvidia",
        "numa_node": 0, "nearest": ["efa_0"],
        "distances": [{"name": "efa_0", "distance": "PIX"}, {"name": "mlx5_0", "distance": "SYS"}],
    }]);
    let linked = verbs().args(["info", "--json"]).succeed();
    let preloaded = verbs().args(["run", "--"]).arg(&program).args(["info", "--json"]).succeed();
    for report in [linked, preloaded] {
        assert_eq!(serde_json::from_str::<Value>(&report)?["accelerators"], expected);
    }
    let text = verbs().arg("info").succeed();
    assert!(
        text.contains("\naccelerator 0001:13:00.0\n") && text.contains("mlx5_0  SYS"),
        "{text}"
    );
    Ok(())
}
