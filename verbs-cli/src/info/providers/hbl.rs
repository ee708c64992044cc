//! Intel Gaudi.

use rdma_verbs::hbl::{HblContext, HblLibrary, OpenOptions};
use rdma_verbs::{Context, Device, Result};

use super::Provider;
use crate::info::section::{Section, Value};

pub struct Hbl;

impl Provider for Hbl {
    fn key(&self) -> &'static str {
        "hbl"
    }

    fn drives(&self, device: &Device) -> bool {
        HblContext::is_supported(device)
    }

    fn open(&self, device: &Device) -> Result<(Context, Section)> {
        let context = HblContext::open_with(device, &OpenOptions::new())?;
        let (library, caps) = (context.library(), context.caps());
        let ports = caps.ports.iter().map(|&number| port(&context, number)).collect();
        let section = Section::new()
            .with("library", library.path().map(|path| path.display().to_string()))
            .text("abi", library.abi())
            .flags("flags", caps.flags)
            .with("ports", Value::Table(ports));
        Ok((context.into(), section))
    }

    fn own_devices(&self) -> Vec<Device> {
        HblLibrary::system().and_then(HblLibrary::devices).unwrap_or_default()
    }
}

/// The driver tells nothing about a port that is down.
fn port(context: &HblContext, number: u8) -> Section {
    let (attr, external) = (context.query_hbl_port(number).ok(), &context.caps().external_ports);
    let attr = attr.as_ref();
    Section::new()
        .with("port", number)
        .with("external", (!external.is_empty()).then(|| external.contains(&number)))
        .with("macro", attr.map(|attr| attr.macro_index))
        .with("lane", attr.map(|attr| attr.lane))
        .with("advanced", attr.map(|attr| attr.advanced))
        .with("max_qps", attr.map(|attr| attr.max_qps))
        .with("max_cqs", attr.map(|attr| attr.max_cqs))
        .with("max_fifos", attr.map(|attr| attr.max_fifos))
        .with("max_encaps", attr.map(|attr| attr.max_encaps))
}
