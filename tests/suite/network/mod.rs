//! Scenes in the Soft-RoCE guest: two hosts on a cable, VLANs, containers and a packet capture.
//!
//! A test that sets one is declared `Guest, Rxe; alone()`. The helpers panic where they cannot do
//! their job.
//!
//! Linux 6.12's rxe sends and receives only in the first network namespace. So both hosts live
//! there, and a container has GIDs but carries no RoCE traffic.

mod capture;
mod gids;
mod interface;
mod place;
mod scenes;

pub use capture::Capture;
pub use interface::Segment;
pub use place::Place;

use crate::capability::Capability;
use crate::harness::{Env, Launch, Result};
use anyhow::ensure;
use std::fs;
use std::process::Command;

/// The routing table that sends each host's addresses across the cable.
const TABLE: u32 = 100;

/// Two hosts, with the Soft-RoCE devices `near` and `far` on the ends of one cable.
///
/// Dropping it removes all that was made in it, which waits until the devices are closed. So make
/// it first in a test, and use the connection manager only in a peer: librdmacm never closes one.
pub struct Network {
    /// Where a program sees only the device `near`.
    pub near: Place,
    /// Where a program sees only the device `far`.
    pub far: Place,
    /// The untagged interfaces `near0` and `far0`, which have only link-local addresses at first.
    pub cable: Segment,
}

impl Network {
    pub fn new(env: &Env) -> Result<Self> {
        ensure!(env.has(Capability::Guest), "a scene reconfigures the machine: declare `Guest`");
        if fs::exists("/sys/class/net/near0")? {
            // An earlier test was killed.
            dismantle();
        }
        ip("link add near0 type veth peer name far0");
        let cable = Segment::start("near0", "far0");
        batch("rdma", "link add near type rxe netdev near0; link add far type rxe netdev far0");
        for family in ["ip -4", "ip -6"] {
            // What this machine sends is looked up in our table before its own addresses are.
            let first = format!("rule add pref 1 iif lo lookup {TABLE}");
            batch(family, &format!("{first}; rule add pref 2 lookup local; rule delete pref 0"));
        }
        Ok(Self { near: Place::host("near")?, far: Place::host("far")?, cable })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        dismantle();
    }
}

/// Removes whatever is there of a scene. The VLANs, macvlans and routes go with the cable.
fn dismantle() {
    let attempt = |tool, lines| drop(command(tool, lines).start().wait());
    attempt("rdma -f", "link delete near; link delete far");
    let rules = "rule add pref 0 lookup local; rule delete pref 1; rule delete pref 2";
    attempt("ip -6 -force", rules);
    attempt("ip -4 -force", &format!("{rules}; link delete near0"));
    place::remove_all();
}

/// Runs commands of `ip`, which semicolons separate: `ip("link set near0 mtu 9000")`.
#[track_caller]
pub fn ip(lines: &str) {
    batch("ip", lines);
}

/// Starting a program is slow in the guest, so one run takes all the lines.
#[track_caller]
fn batch(tool: &str, lines: &str) {
    command(tool, lines).succeed();
}

fn command(tool: &str, lines: &str) -> Command {
    let script = std::env::temp_dir().join("network-commands");
    fs::write(&script, lines.replace(';', "\n") + "\n").expect("the scratch directory is there");
    let mut words = tool.split(' ');
    let mut command = Command::new(words.next().expect("a program"));
    command.args(words).arg("-b").arg(script).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}
