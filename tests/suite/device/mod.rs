//! Finding and opening devices, asking about their ports, and choosing among them.

mod choices;
mod diagnosis;
pub mod environment;
mod events;
mod list;
mod network;
mod port_counters;
mod ports;
mod topology;

use crate::fixture::worker_on;
use crate::harness::{Env, Result};
use rdma_verbs::{Context, Gid, Worker};
use verbs_sim::{Device, GidKind};

fn worker_of(env: &Env, nic: &Device) -> Result<Worker> {
    Ok(worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 256)?)
}

/// Puts an address into a slot of a simulated port: `network`, with the last two bytes by which the
/// fabric finds that port.
fn add_address(nic: &Device, port: u8, slot: usize, network: &str) -> Gid {
    let mut octets = network.parse::<Gid>().expect("an address").octets();
    octets[14..].copy_from_slice(&nic.gid(port, 0).expect("a first GID").address.octets()[14..]);
    nic.set_gid(port, slot, Some(verbs_sim::Gid::new(octets.into(), GidKind::RoceV2)));
    octets.into()
}
