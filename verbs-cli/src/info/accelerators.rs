//! Which NICs are near which accelerators.

use rdma_verbs::Device;
use rdma_verbs::topology::{self, Accelerator};

use super::section::{Section, Value};
use super::warnings::Warnings;

/// Each accelerator, with its distance from each of `devices`.
pub fn report(devices: &[Device], warnings: &mut Warnings) -> Value {
    let describe_all =
        || topology::accelerators()?.iter().map(|it| describe(it, devices)).collect();
    let blocks: rdma_verbs::Result<_> = describe_all();
    Value::Blocks(blocks.inspect_err(|error| warnings.add(error)).unwrap_or_default())
}

fn describe(accelerator: &Accelerator, devices: &[Device]) -> rdma_verbs::Result<Section> {
    let measure = |device: &Device| {
        device.distance_to(accelerator.address).map(|distance| (distance, device.name().to_owned()))
    };
    let mut distances = devices.iter().map(measure).collect::<Result<Vec<_>, _>>()?;
    distances.sort_by_key(|(distance, _)| *distance);
    let nearest = distances.iter().take_while(|(distance, _)| *distance == distances[0].0);
    let nearest = nearest.map(|(_, name)| name.clone()).collect();
    let row = |(distance, name)| Section::new().with("name", name).text("distance", distance);
    Ok(Section::new()
        .text("pci_address", accelerator.address)
        .hex("vendor_id", accelerator.vendor_id)
        .hex("device_id", accelerator.device_id)
        .with("driver", accelerator.driver.clone())
        .with("numa_node", accelerator.numa_node)
        .with("nearest", Value::Words(nearest))
        .with("distances", Value::Table(distances.into_iter().map(row).collect())))
}
