//! What decides a QP's way through the network: its port of a bond, its UDP source port, and its ECE
//! options.
//!
//! These are stored and reported. No traffic here depends on them.

use crate::nic::qp::{Qp, QpAttr, Service, State};
use crate::{Builder, Link};

pub(super) struct Paths {
    /// The number of ports in the device's bond, or 0.
    pub lag_ports: u8,
    /// Whether a QP's UDP source port can be changed.
    pub moves_udp_port: bool,
    /// The ECE options that the device offers, or 0.
    pub ece: u32,
    is_roce: bool,
    /// The port of the bond that the latest QP got.
    last_lag_port: u8,
}

impl Paths {
    pub fn new(options: &Builder, has_path_control: bool) -> Self {
        let is_roce = options.link == Link::Roce;
        Self {
            lag_ports: options.lag_ports.unwrap_or(0),
            moves_udp_port: is_roce && has_path_control,
            ece: options.ece,
            is_roce,
            last_lag_port: 0,
        }
    }

    /// What the device takes of the ECE options that it is asked for. No public source has the
    /// firmware's rule.
    pub fn accept_ece(&self, asked: u32) -> u32 {
        const VERSION: u32 = 0xf000_0000;
        (asked & VERSION).min(self.ece & VERSION) | asked & self.ece & !VERSION
    }

    /// Makes the kernel's choices for a QP that is about to get the attributes `next`.
    pub fn choose(&mut self, qp: &Qp, next: &mut QpAttr) {
        match (qp.attr.state, next.state) {
            (State::Reset, State::Init) if self.lag_ports > 1 && qp.service != Service::Dct => {
                self.last_lag_port = self.last_lag_port % self.lag_ports + 1;
                next.lag_port = self.last_lag_port;
            }
            (State::Init, State::Rtr) if self.is_roce && qp.service.is_connected() => {
                next.udp_port = udp_port(next.path.flow_label, qp.number, next.dest_qp);
            }
            _ => {}
        }
    }
}

/// Linux folds the flow label into a port from 0xc000. Without a label it folds the product of the
/// two QP numbers into one first.
fn udp_port(flow_label: u32, local: u32, remote: u32) -> u16 {
    let fold = |value: u64, bits: u32| value ^ value >> bits;
    let label = match flow_label {
        0 => fold(fold(u64::from(local) * u64::from(remote), 20), 40) & 0xf_ffff,
        given => given.into(),
    };
    0xc000 | (fold(label, 14) & 0x3fff) as u16
}
