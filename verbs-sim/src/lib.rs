#![doc = include_str!("../README.md")]
#![cfg_attr(
    test,
    allow(unexpected_cfgs, reason = "inventory names systems that older compilers lack")
)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("verbs-sim runs on 64-bit Linux only");

mod abi;
mod cm;
mod control;
mod devices;
mod dma;
mod fabric;
mod fork;
mod interpose;
mod nic;
mod pci;
mod sys;
mod transport;
mod uverbs;

pub use control::builder::Builder;
pub use control::device::Device;
pub use control::error::Error;
pub use control::fabric::Fabric;
pub use control::model::{Link, Model};
pub use control::pci::{PciBuilder, PciDevice};
pub use control::process::{Devices, check_device_list, start, start_from_env, start_on_first_use};
pub use control::values::{FailedCommand, Gid, GidKind, LiveObject, ObjectKind, Status, Trace};
#[doc(hidden)]
pub use interpose::paths::{restore as restore_path, translate as translate_path};
