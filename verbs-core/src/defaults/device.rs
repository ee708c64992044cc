//! Choosing the device.

use super::Chosen;
use super::environment::{self, DEVICE};
use super::port::{Fitness, operators_port};
use crate::device::{Context, Device};
use crate::error::{Error, ErrorExt, Result};

/// The name of the device that the operator has chosen.
///
/// # Errors
/// `InvalidInput` if the variable is malformed.
pub fn operators_device() -> Result<Option<String>> {
    Ok(environment::device()?.map(|(name, _)| name))
}

/// Opens the operator's device if it `suits`, or else the first of the fittest that do. `None` if
/// none of `devices` suits.
///
/// # Errors
/// Those of [`Context::open_first`], with those of `open` for a device that does not open.
pub fn choose_device<T: AsRef<Context>>(
    devices: &[Device],
    suits: impl Fn(&Device) -> bool,
    open: impl Fn(&Device) -> Result<T>,
) -> Result<Option<Chosen<T>>> {
    if let Some(name) = operators_device()? {
        let blame = |error: Error| error.because(format_args!("{DEVICE} names that device"));
        let device = Device::find(&name).map_err(blame)?;
        if suits(&device) {
            let opened = open(&device).map_err(blame)?;
            operators_port(opened.as_ref())?;
            return Ok(Some(Chosen::new(opened, format!("{DEVICE} names it"))));
        }
    }
    let mut suitable: Vec<_> = devices.iter().filter(|device| suits(device)).collect();
    let moves_data = |device: &&Device| device.guess_quirks().has_data_path;
    if suitable.iter().any(moves_data) {
        suitable.retain(moves_data);
    }
    match suitable[..] {
        [only] => Ok(Some(Chosen::new(open(only)?, "there is no other to choose"))),
        _ => fittest(suitable.into_iter().map(open)),
    }
}

/// It opens no more devices once it has one that is ready. If none opens, the error is the first's.
fn fittest<T: AsRef<Context>>(
    devices: impl Iterator<Item = Result<T>>,
) -> Result<Option<Chosen<T>>> {
    let (mut best, mut failure) = (None, None);
    for opened in devices {
        match opened.map(|opened| (Fitness::of_device(opened.as_ref()), opened)) {
            Ok(new) if best.as_ref().is_none_or(|(old, _)| new.0 < *old) => best = Some(new),
            Ok(_) => {}
            Err(error) => failure = failure.or(Some(error)),
        }
        if matches!(best, Some((Fitness::Ready, _))) {
            break;
        }
    }
    match best {
        Some((fitness, opened)) => Ok(Some(Chosen::new(opened, fitness.reason("device")))),
        None => failure.map_or(Ok(None), Err),
    }
}
