//! Giving a whole process simulated devices in place of its real ones.

use std::ops::Deref;

use crate::{Builder, Device, Error, Fabric, PciBuilder, PciDevice, interpose};

const DEVICES: &str = "VERBS_SIM";

/// The NICs that [`start`] plugged in, in the order of its list. They stay until this is dropped,
/// so leaving it unused is a mistake:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// verbs_sim::start("mlx5").unwrap();
/// ```
#[derive(Debug)]
#[must_use = "dropping the devices unplugs them"]
pub struct Devices {
    nics: Vec<Device>,
    _others: Vec<PciDevice>,
}

impl Deref for Devices {
    type Target = [Device];

    fn deref(&self) -> &[Device] {
        &self.nics
    }
}

fn parse(devices: &str) -> Result<(Vec<Builder>, Vec<PciBuilder>), Error> {
    let (fabric, mut nics, mut others) = (Fabric::from_env()?, Vec::new(), Vec::new());
    for text in devices.split(',').map(str::trim) {
        match PciBuilder::parse(text) {
            Some(other) => others.push(other?),
            None => nics.push(text.parse::<Builder>()?.fabric(&fabric)),
        }
    }
    Ok((nics, others))
}

fn asked_for() -> Option<String> {
    let devices = std::env::var_os(DEVICES).filter(|devices| !devices.is_empty())?;
    Some(devices.to_string_lossy().into_owned())
}

/// Plugs in the devices of a comma-separated list, such as `mlx5` or `mlx5:link=roce,efa`, and
/// hides the real ones from libibverbs. An entry describes a [NIC](Builder) or [another PCI device](PciBuilder).
///
/// They join [`Fabric::from_env`], so two processes that call this find each other.
///
/// # Errors
/// [`Error::Options`] if the list is malformed, and those of [`Builder::build`].
pub fn start(devices: &str) -> Result<Devices, Error> {
    let (nics, others) = parse(devices)?;
    interpose::hide_other_devices()?;
    let _others = others.iter().map(PciBuilder::build).collect::<Result<_, _>>()?;
    Ok(Devices { nics: nics.iter().map(Builder::build).collect::<Result<_, _>>()?, _others })
}

/// Calls [`start`] with the list in `VERBS_SIM`. Without that variable it does nothing.
///
/// # Errors
/// Those of [`start`].
pub fn start_from_env() -> Result<Devices, Error> {
    asked_for()
        .map_or(Ok(Devices { nics: Vec::new(), _others: Vec::new() }), |devices| start(&devices))
}

/// Says what [`start`] would find wrong with a list, as far as that shows without plugging it in.
#[doc(hidden)]
pub fn check_device_list(devices: &str) -> Result<(), Error> {
    parse(devices).and_then(|_| interpose::load_libibverbs())
}

/// As [`start_from_env`], but only once the process lists its devices. For the preloaded library.
#[doc(hidden)]
pub fn start_on_first_use() -> Result<(), Error> {
    asked_for().map_or(Ok(()), |_| interpose::start_on_first_use())
}
