//! The files of a port: its state, its tables and its counters.

use std::path::PathBuf;
use std::{fs, io};

use super::{Place, Tree, groups, replace, write};
use crate::GidKind;
use crate::devices::Spec;
use crate::nic::Core;
use crate::nic::port::{Layer, Port};

/// The text of `rate`, from the codes of `ibv_port_attr`.
fn rate((width, speed): (u8, u32)) -> String {
    let lanes = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let (gigabits, name) = match speed {
        2 => (5.0, "DDR"),
        4 => (10.0, "QDR"),
        8 => (10.0, "FDR10"),
        16 => (14.0, "FDR"),
        32 => (25.0, "EDR"),
        64 => (50.0, "HDR"),
        128 => (100.0, "NDR"),
        256 => (200.0, "XDR"),
        _ => (2.5, "SDR"),
    };
    format!("{} Gb/sec ({lanes}X {name})", f64::from(lanes) * gigabits)
}

impl Tree {
    fn port_directory(&self, place: &Place, number: u8) -> PathBuf {
        self.root.join(place.directory()).join(format!("ports/{number}"))
    }

    pub(super) fn write_port(
        &self,
        place: &Place,
        number: u8,
        port: &Port,
        spec: &Spec,
    ) -> io::Result<()> {
        let directory = self.port_directory(place, number);
        let (layer, manager) = match port.layer {
            Layer::Unspecified => ("Unknown", 0),
            Layer::InfiniBand => ("InfiniBand", 1),
            Layer::Ethernet => ("Ethernet", 0),
        };
        for (name, text) in [
            ("link_layer", layer),
            ("rate", &rate(spec.width_and_speed)),
            ("lid_mask_count", "0"),
            ("sm_lid", &format!("{manager:#x}")),
        ] {
            write(&directory, name, text)?;
        }
        self.write_lid(place, number, port)?;
        self.write_state(place, number, port)?;
        (0..port.pkeys.len()).try_for_each(|index| self.write_pkey(place, number, port, index))?;
        let mut used = (0..port.gids.len()).filter(|&index| port.gid(index).is_some());
        used.try_for_each(|index| self.write_gid(place, number, port, index))
    }

    /// Adds the files that are too many for every device to have, or that only the preloaded library
    /// can keep up to date.
    pub fn complete(&self, place: &Place, core: &Core) -> io::Result<()> {
        (1..).zip(&core.ports).try_for_each(|(n, port)| self.write_empty_gids(place, n, port))?;
        self.write_counters(place, core)
    }

    fn write_empty_gids(&self, place: &Place, number: u8, port: &Port) -> io::Result<()> {
        let directory = self.port_directory(place, number).join("gids");
        let mut empty = (0..port.gids.len()).filter(|&index| port.gid(index).is_none());
        let Some(first) = empty.next().map(|index| index.to_string()) else { return Ok(()) };
        write(&directory, &first, &groups(&[0; 16]))?;
        // There are hundreds, and a link costs less than a file.
        let first = directory.join(first);
        empty.map(|index| directory.join(index.to_string())).try_for_each(|path| {
            fs::hard_link(&first, &path).or_else(|_| fs::copy(&first, &path).map(drop))
        })
    }

    pub fn write_lid(&self, place: &Place, number: u8, port: &Port) -> io::Result<()> {
        let lid = if port.layer == Layer::InfiniBand { port.address } else { 0 };
        replace(&self.port_directory(place, number), "lid", Some(&format!("{lid:#x}")))
    }

    pub fn write_state(&self, place: &Place, number: u8, port: &Port) -> io::Result<()> {
        let directory = self.port_directory(place, number);
        let (state, physical) =
            if port.up { ("4: ACTIVE", "5: LinkUp") } else { ("1: DOWN", "3: Disabled") };
        replace(&directory, "state", Some(state))?;
        replace(&directory, "phys_state", Some(physical))
    }

    pub fn write_pkey(
        &self,
        place: &Place,
        number: u8,
        port: &Port,
        index: usize,
    ) -> io::Result<()> {
        let text = format!("{:#06x}", port.pkeys[index]);
        replace(&self.port_directory(place, number), &format!("pkeys/{index}"), Some(&text))
    }

    pub fn write_gid(
        &self,
        place: &Place,
        number: u8,
        port: &Port,
        index: usize,
    ) -> io::Result<()> {
        let (directory, gid) = (self.port_directory(place, number), port.gid(index));
        let kind =
            gid.map(|gid| if gid.kind == GidKind::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" });
        let interface =
            gid.and(port.interface.as_deref()).filter(|_| port.layer == Layer::Ethernet);
        let address = groups(&gid.map_or([0; 16], |gid| gid.address.octets()));
        replace(&directory, &format!("gid_attrs/types/{index}"), kind)?;
        replace(&directory, &format!("gid_attrs/ndevs/{index}"), interface)?;
        replace(&directory, &format!("gids/{index}"), Some(&address))
    }

    pub fn write_counters(&self, place: &Place, core: &Core) -> io::Result<()> {
        for (number, port) in (1..).zip(&core.ports) {
            let (sent, received) = (port.counters.sent, port.counters.received);
            let values: &[_] = match port.layer {
                Layer::Unspecified => &[
                    ("hw_counters/tx_bytes", sent.bytes),
                    ("hw_counters/tx_pkts", sent.packets),
                    ("hw_counters/rx_bytes", received.bytes),
                    ("hw_counters/rx_pkts", received.packets),
                ],
                _ if core.spec.has_cm => &[
                    // These two count words of four bytes.
                    ("counters/port_xmit_data", sent.bytes / 4),
                    ("counters/port_rcv_data", received.bytes / 4),
                    ("counters/port_xmit_packets", sent.packets),
                    ("counters/port_rcv_packets", received.packets),
                    ("hw_counters/out_of_buffer", port.counters.out_of_buffer),
                ],
                _ => &[],
            };
            let directory = self.port_directory(place, number);
            for (name, value) in values {
                replace(&directory, name, Some(&value.to_string()))?;
            }
        }
        Ok(())
    }
}
