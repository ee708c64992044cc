//! One command to the firmware, and its answer.

use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;
use crate::nic::Core;
use crate::sys::{Reply, require};
use crate::uverbs::Call;

/// The firmware's refusal: an `MLX5_CMD_STAT_*`.
#[derive(Clone, Copy)]
pub(super) struct Refusal(pub u8);

pub(super) type Answer<T = ()> = Result<T, Refusal>;

/// Refuses with `status` unless the condition holds.
pub(super) fn check(condition: bool, status: u8) -> Answer {
    if condition { Ok(()) } else { Err(Refusal(status)) }
}

/// A real syndrome names the check that failed, and none is public. Ours is this, the opcode and the
/// status.
const SYNDROME: u32 = 0x5100_0000;

pub(super) struct Command {
    /// The handle of the context that sent it.
    pub context: u32,
    pub input: Vec<u8>,
    /// Zeroes, as many as the program has room for.
    pub output: Vec<u8>,
    output_id: u16,
}

impl Command {
    /// The command in the attribute `input`, to be answered in the attribute `output`.
    pub fn read(call: &Call, input: u16, output: u16) -> Reply<Self> {
        let has_headers = call.len(input) >= mbox_in::BYTES && call.len(output) >= mbox_out::BYTES;
        require(has_headers, libc::EINVAL)?;
        Ok(Self {
            context: call.context,
            input: call.input_bytes(input)?,
            output: vec![0; call.len(output)],
            output_id: output,
        })
    }

    pub fn opcode(&self) -> u32 {
        mbox_in::opcode.get(&self.input)
    }

    /// Refuses a command whose input or output has fewer bytes than these.
    pub fn needs(&self, input: usize, output: usize) -> Answer {
        check(self.input.len() >= input, MLX5_CMD_STAT_BAD_INP_LEN_ERR)?;
        check(self.output.len() >= output, MLX5_CMD_STAT_BAD_OUTP_LEN_ERR)
    }

    /// Checks a number in the command, of a kind of object whose number is its handle: a PD, a CQ or
    /// a UMEM.
    pub fn names(&self, core: &mut Core, kind: ObjectKind, number: u32) -> Answer<u32> {
        let found = core.objects.get(self.context, kind, number).is_ok();
        check(found, MLX5_CMD_STAT_BAD_RES_ERR).map(|()| number)
    }

    /// Makes a handle for a new object, which keeps its `parents` from being destroyed.
    pub fn add(
        &self,
        core: &mut Core,
        kind: ObjectKind,
        most: u32,
        parents: &[u32],
    ) -> Answer<u32> {
        let added = core.objects.add(self.context, kind, most, parents);
        added.map_err(|_| Refusal(MLX5_CMD_STAT_LIM_ERR))
    }

    /// Gives the program the output, which after a refusal comes with `EREMOTEIO`.
    pub fn answer<T>(mut self, call: &Call, answer: Answer<T>) -> Reply<T> {
        if let Err(Refusal(status)) = answer {
            let syndrome = SYNDROME | self.opcode() << 8 | u32::from(status);
            self.output.fill(0);
            mbox_out::status.set(&mut self.output, status);
            mbox_out::syndrome.set(&mut self.output, syndrome);
        }
        call.output(self.output_id, &self.output)?;
        answer.map_err(|_| libc::EREMOTEIO)
    }
}
