//! What every device can tell.

use rdma_verbs::{Context, Device, DeviceAttr};

use super::providers::PROVIDERS;
use super::section::{Section, Value};
use super::warnings::Warnings;
use super::{defaults, port};

/// The device's report, and the reason if it does not open.
pub fn describe(device: &Device, warnings: &mut Warnings) -> (Section, Option<String>) {
    let (mut opened, mut extra) = (None, None);
    if let Some(provider) = PROVIDERS.iter().find(|provider| provider.drives(device)) {
        let section = match provider.open(device) {
            Ok((context, section)) => {
                opened = Some(context);
                section
            }
            Err(error) => Section::new().text("error", error),
        };
        extra = Some((provider.key(), section));
    }
    let opened = opened.map_or_else(|| device.open(), Ok);
    let error = opened.as_ref().err().map(ToString::to_string);

    let mut report = Section::new()
        .with("name", device.name())
        .with("simulated", device.is_simulated())
        .with("error", error.clone())
        .with("driver", device.driver())
        .with("board_id", device.board_id())
        .with("pci_address", device.pci_address())
        .with("numa_node", device.numa_node());
    let Ok(context) = opened else { return (report, error) };

    let attr = context.attr();
    let ports = context.ports().map(|number| {
        let port =
            context.query_port(number).and_then(|attr| port::report(&context, &attr, warnings));
        port.unwrap_or_else(|error| Section::new().with("port", number).text("error", error))
    });
    report = report
        .text("node_guid", attr.node_guid)
        .text("sys_image_guid", attr.sys_image_guid)
        .hex("vendor_id", attr.vendor_id)
        .with("vendor_part_id", attr.vendor_part_id)
        .hex("hw_ver", attr.hw_ver)
        .text("fw_ver", &attr.fw_ver)
        .with("default_port", defaults::port(&context))
        .with("ports", Value::Blocks(ports.collect()))
        .with("capabilities", capabilities(&context))
        .with("limits", limits(attr));
    if let Some((key, section)) = extra {
        report = report.with(key, section);
    }
    (report, None)
}

fn capabilities(context: &Context) -> Section {
    let attr = context.attr();
    Section::new()
        .with("iwarp", context.device().is_iwarp())
        .text("atomics", attr.atomic_cap)
        .with("timestamps", attr.timestamp_mask != 0)
        .with("clock_khz", known(attr.clock_khz))
        .with("on_demand_paging", attr.on_demand_paging)
        .flags("odp_rc", attr.odp_rc)
        .flags("odp_uc", attr.odp_uc)
        .flags("odp_ud", attr.odp_ud)
        .with("comp_vectors", context.comp_vectors())
        .flags("flags", attr.caps)
}

fn limits(attr: &DeviceAttr) -> Section {
    Section::new()
        .with("max_qp", attr.max_qp)
        .with("max_qp_wr", attr.max_qp_wr)
        .with("max_sge", attr.max_sge)
        .with("max_sge_rd", attr.max_sge_rd)
        .with("max_qp_rd_atom", attr.max_qp_rd_atom)
        .with("max_qp_init_rd_atom", attr.max_qp_init_rd_atom)
        .with("max_cq", attr.max_cq)
        .with("max_cqe", attr.max_cqe)
        .with("max_mr", attr.max_mr)
        .hex("max_mr_size", attr.max_mr_size)
        .with("max_pd", attr.max_pd)
        .with("max_ah", attr.max_ah)
        .with("max_srq", attr.max_srq)
        .with("max_srq_wr", attr.max_srq_wr)
        .with("max_srq_sge", attr.max_srq_sge)
}

/// The library gives 0 for a figure that the device does not report.
pub fn known(figure: u64) -> Option<u64> {
    (figure != 0).then_some(figure)
}
