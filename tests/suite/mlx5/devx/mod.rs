//! Commands to the firmware, and the objects that they create.

mod commands;
mod lifetimes;
pub mod queues;
mod traffic;

use rdma_verbs::mlx5::devx::Field;

/// Where most commands and answers have the number of their object.
const NUMBER: Field = Field::new(0x48, 24);

/// A command that is long enough for a queue's context.
fn command(opcode: u64, fields: &[(Field, u32)]) -> Vec<u8> {
    let mut input = vec![0; 0x880 / 8];
    Field::OPCODE.set(&mut input, opcode);
    fields.iter().for_each(|&(field, value)| field.set(&mut input, value.into()));
    input
}
