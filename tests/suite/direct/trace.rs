//! What the device saw, less what may differ between two correct drivers.

use verbs_sim::Trace;

const SEND: u8 = 0x0a;
const SEND_WITH_IMM: u8 = 0x0b;
const WRITE_WITH_IMM: u8 = 0x09;
const COMPARE_SWAP: u8 = 0x11;
const FETCH_ADD: u8 = 0x12;

/// Queue pairs are named by their place in a list.
#[derive(Debug, PartialEq)]
pub enum Seen {
    /// `len` is 8, or that of a BlueFlame copy.
    Doorbell {
        qp: usize,
        second_half: bool,
        len: usize,
        bytes: Vec<u8>,
    },
    Record {
        qp: usize,
        value: u32,
    },
    Wqe {
        qp: usize,
        index: u16,
        bytes: Vec<u8>,
    },
    Arm {
        request: [u8; 4],
        record: u32,
    },
}

/// One worker's queue pairs.
pub struct Numbers {
    pub qps: [u32; 2],
    /// Whether WQEs have an address vector.
    pub addressed: bool,
}

impl Numbers {
    pub fn view(&self, trace: Trace) -> Seen {
        match trace {
            Trace::Doorbell { qp, offset, bytes, .. } => {
                let (second_half, len) = (offset & 0x100 != 0, bytes.len());
                Seen::Doorbell { qp: self.place(qp), second_half, len, bytes: self.wqe(bytes) }
            }
            Trace::DoorbellRecord { qp, value, .. } => Seen::Record { qp: self.place(qp), value },
            Trace::Wqe { qp, index, bytes, .. } => {
                Seen::Wqe { qp: self.place(qp), index, bytes: self.wqe(bytes) }
            }
            // The rest of the write is the CQ's number, without which the device finds no record.
            Trace::Arm { bytes: [a, b, c, d, ..], record, .. } => {
                Seen::Arm { request: [a, b, c, d], record }
            }
            other => panic!("the device saw {other:?}"),
        }
    }

    fn place(&self, number: u32) -> usize {
        self.qps.iter().position(|&own| own == number).expect("the queue pair is this worker's")
    }

    fn rename(&self, number: &mut [u8]) {
        let place = self.place(u32::from_be_bytes([0, number[0], number[1], number[2]]));
        number.copy_from_slice(&[0, 0, place as u8]);
    }

    /// Clears the bytes that the device ignores, where libmlx5 leaves what was in the ring before.
    fn wqe(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        self.rename(&mut bytes[4..7]);
        if bytes.len() == 8 {
            return bytes;
        }
        let (opcode, mut at) = (bytes[3], 16);
        bytes.truncate(usize::from(bytes[7]) * 16);
        if ![SEND_WITH_IMM, WRITE_WITH_IMM].contains(&opcode) {
            bytes[12..16].fill(0);
        }
        if self.addressed {
            self.rename(&mut bytes[at + 9..at + 12]);
            at += 48;
        }
        if ![SEND, SEND_WITH_IMM].contains(&opcode) {
            at += 16;
        }
        if opcode == FETCH_ADD {
            bytes[at + 8..at + 16].fill(0);
        }
        if [COMPARE_SWAP, FETCH_ADD].contains(&opcode) {
            at += 16;
        }
        if let Some(&[0x80, 0, high, low]) = bytes.get(at..at + 4) {
            bytes[at + 4 + usize::from(u16::from_be_bytes([high, low]))..].fill(0);
        }
        bytes
    }
}
