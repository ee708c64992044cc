//! `verbs info`: what this machine has, or why it has nothing.

mod accelerators;
mod defaults;
mod device;
mod port;
mod providers;
mod section;
mod warnings;

use anyhow::{Result, bail};
use rdma_verbs::{Device, Library, Region};

use crate::output;
use providers::PROVIDERS;
use section::{Section, Value};
use warnings::Warnings;

#[derive(clap::Args)]
pub struct Args {
    /// Show this device only
    #[arg(short = 'd', long, value_name = "NAME")]
    ib_dev: Option<String>,

    /// Print one JSON object, also when there is no device
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let listed = list(args.ib_dev.as_deref());
    let mut warnings = Warnings::default();
    warnings.check_locked_memory(Region::locked_memory_limit());
    let environment = defaults::environment(&mut warnings);
    // A host whose devices only a vendor's library lists has no default among libibverbs'.
    let default_device = Device::list().is_ok().then(|| defaults::device(&mut warnings));
    let describe = |device| device::describe(device, &mut warnings);
    let (devices, errors): (Vec<_>, Vec<_>) = listed.iter().flatten().map(describe).unzip();
    let accelerators = accelerators::report(listed.as_deref().unwrap_or_default(), &mut warnings);
    let error = match listed {
        Err(error) => Some(error.to_string()),
        Ok(_) => errors.into_iter().collect::<Option<Vec<_>>>().map(|errors| errors.join("; ")),
    };

    let library = Library::system().ok().map(|library| {
        Section::new()
            .with("path", library.path().map(|path| path.display().to_string()))
            .with("rdma_core", library.release())
    });
    let report = Section::new().with("version", env!("CARGO_PKG_VERSION")).with("library", library);
    let report = match Region::locked_memory_limit() {
        None if !args.json => report.with("locked_memory_limit", "unlimited"),
        limit => report.with("locked_memory_limit", limit),
    };
    let report = report
        .with("environment", environment)
        .with("default_device", default_device)
        .with("warnings", warnings)
        .with("devices", Value::Blocks(devices))
        .with("accelerators", accelerators);
    if args.json {
        output::json(&report.with("error", error.clone()))?;
    } else {
        output::line(report)?;
    }
    match error {
        Some(error) => bail!("no usable RDMA device: {error}"),
        None => Ok(()),
    }
}

/// The devices of every library, or the one called `only`. It is never empty.
fn list(only: Option<&str>) -> rdma_verbs::Result<Vec<Device>> {
    let mut own: Vec<_> = PROVIDERS.iter().flat_map(|provider| provider.own_devices()).collect();
    own.retain(|device| only.is_none_or(|name| name == device.name()));
    let mut devices = match only.map_or_else(Device::list, |name| Ok(vec![Device::find(name)?])) {
        Err(_) if !own.is_empty() => Vec::new(),
        listed => listed?,
    };
    devices.retain(|device| own.iter().all(|other| other.name() != device.name()));
    devices.extend(own);
    Ok(devices)
}
