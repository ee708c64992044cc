//! Sending a command, and reading the firmware's refusal.

use std::ffi::{c_int, c_void};
use std::io;

use verbs_core::provider::{ContextExt, ErrorExt, open_enum};
use verbs_core::{Context, Error, ErrorKind, Result};

use super::Field;

const STATUS: Field = Field::new(0, 8);
const SYNDROME: Field = Field::new(0x20, 32);

/// Every command and every answer starts with this many bytes.
const HEADER: usize = 16;
/// An attribute of an ioctl has a 16-bit length, and libibverbs aborts on a longer one.
const LONGEST: usize = u16::MAX as usize;

open_enum! {
    /// Why the firmware refused a command.
    #[doc(alias = "MLX5_CMD_STAT")]
    pub struct Status(u8) {
        INTERNAL_ERROR = 0x01 => "internal error",
        BAD_OPCODE = 0x02 => "bad opcode",
        BAD_PARAMETER = 0x03 => "bad parameter",
        BAD_SYSTEM_STATE = 0x04 => "bad system state",
        BAD_RESOURCE = 0x05 => "bad resource",
        RESOURCE_BUSY = 0x06 => "resource busy",
        NOT_READY = 0x07 => "not ready",
        LIMIT_EXCEEDED = 0x08 => "limit exceeded",
        BAD_RESOURCE_STATE = 0x09 => "bad resource state",
        BAD_INDEX = 0x0a => "bad index",
        NO_RESOURCES = 0x0f => "no resources",
        BAD_QP_STATE = 0x10 => "bad QP state",
        BAD_PACKET = 0x30 => "bad packet",
        BAD_SIZE = 0x40 => "bad size for the outstanding CQEs",
        BAD_INPUT_LENGTH = 0x50 => "bad input length",
        BAD_OUTPUT_LENGTH = 0x51 => "bad output length",
    }
}

impl Status {
    fn kind(self) -> ErrorKind {
        match self {
            Self::BAD_OPCODE => ErrorKind::Unsupported,
            Self::BAD_PARAMETER
            | Self::BAD_RESOURCE
            | Self::BAD_INDEX
            | Self::BAD_PACKET
            | Self::BAD_SIZE
            | Self::BAD_INPUT_LENGTH
            | Self::BAD_OUTPUT_LENGTH => ErrorKind::InvalidInput,
            Self::BAD_SYSTEM_STATE | Self::BAD_RESOURCE_STATE | Self::BAD_QP_STATE => {
                ErrorKind::InvalidState
            }
            Self::RESOURCE_BUSY | Self::NOT_READY => ErrorKind::Busy,
            Self::LIMIT_EXCEEDED | Self::NO_RESOURCES => ErrorKind::OutOfMemory,
            _ => ErrorKind::Other,
        }
    }
}

/// The failure of a command. It converts to [`Error`], whose message has the status and the syndrome.
///
/// | Refused by | [`kind`](Self::kind) |
/// |---|---|
/// | this library: the input or the output is not 16 to 65,535 bytes long | `InvalidInput` |
/// | a kernel without DEVX | `Unsupported` |
/// | the kernel: the context lacks DEVX, the call does not take the opcode, or the command names another object | `InvalidInput` |
/// | the firmware | by its [`Status`]: `Unsupported`, `InvalidInput`, `InvalidState`, `Busy`, `OutOfMemory` or `Other` |
///
/// An older kernel turns the firmware's status into an errno, and passes on neither it nor the syndrome.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct CommandError {
    error: Error,
    refusal: Option<(Status, u32)>,
}

impl CommandError {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The firmware's reason, if it was the firmware that refused.
    pub fn status(&self) -> Option<Status> {
        self.refusal.map(|(status, _)| status)
    }

    /// The number of the check that failed in the firmware, which NVIDIA can look up.
    pub fn syndrome(&self) -> Option<u32> {
        self.refusal.map(|(_, syndrome)| syndrome)
    }

    /// The error of a command of this crate's own, which the kernel refuses only without DEVX.
    /// `who_needs` starts the sentence that says so.
    pub(crate) fn of_valid_command(self, who_needs: &str) -> Error {
        match (self.refusal, self.kind()) {
            (None, ErrorKind::InvalidInput | ErrorKind::Unsupported) => self
                .error
                .with_kind(ErrorKind::Unsupported)
                .because(format_args!("{who_needs} DEVX, which this context was not granted"))
                .with_remedy("open with `OpenFlags::DEVX`, which fails with the kernel's reason"),
            _ => self.error,
        }
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        Self { error, refusal: None }
    }
}

impl From<CommandError> for Error {
    fn from(failure: CommandError) -> Self {
        failure.error
    }
}

impl From<CommandError> for io::Error {
    fn from(failure: CommandError) -> Self {
        failure.error.into()
    }
}

/// A command, and the room for its answer.
pub(super) struct Command<'a> {
    pub context: &'a Context,
    pub input: &'a [u8],
    pub output: &'a mut [u8],
}

/// The C functions that take an object, a command and room for the answer.
type Function<T, R> = unsafe extern "C" fn(*mut T, *const c_void, usize, *mut c_void, usize) -> R;

impl Command<'_> {
    /// Sends it by a function that returns a status.
    ///
    /// # Safety
    /// `to` is a live object of the context, which `function` takes, and the command is harmless.
    pub unsafe fn send<T>(
        self,
        (verb, function): (&'static str, Function<T, c_int>),
        to: *mut T,
    ) -> Result<(), CommandError> {
        let context = self.context;
        self.run(verb, |input, output| {
            // SAFETY: the caller's promise. Each pointer comes with its slice's length.
            context.status(verb, || unsafe { call(function, to, input, output) })
        })
    }

    /// Checks the lengths, runs `send`, and explains its failure.
    pub fn run<R>(
        self,
        verb: &'static str,
        send: impl FnOnce(&[u8], &mut [u8]) -> Result<R>,
    ) -> Result<R, CommandError> {
        let Self { context, input, output } = self;
        for (what, len) in [("input", input.len()), ("output", output.len())] {
            if !(HEADER..=LONGEST).contains(&len) {
                let cause =
                    format!("a command's {what} has {HEADER} to {LONGEST} bytes, not {len}");
                return Err(context.error(ErrorKind::InvalidInput, cause).with_verb(verb).into());
            }
        }
        // So that a status there is this command's.
        output[..HEADER].fill(0);
        send(input, output).map_err(|error| {
            let (opcode, status) = (Field::OPCODE.get(input), Status(STATUS.get(output) as u8));
            if error.errno() != Some(libc::EREMOTEIO) || status.0 == 0 {
                let error = error.because(format_args!("opcode {opcode:#x}"));
                return explain(error, "the call takes this opcode, with its own object's number").into();
            }
            let syndrome = SYNDROME.get(output) as u32;
            let error = error.with_kind(status.kind()).because(format_args!(
                "the firmware refused opcode {opcode:#x}: {status} (status {:#x}), syndrome {syndrome:#x}",
                status.0
            ));
            CommandError { error, refusal: Some((status, syndrome)) }
        })
    }
}

/// # Safety
/// As for [`Command::send`].
pub(super) unsafe fn call<T, R>(
    function: Function<T, R>,
    to: *mut T,
    input: &[u8],
    output: &mut [u8],
) -> R {
    // SAFETY: the caller's promise. Each pointer comes with its slice's length.
    unsafe {
        function(to, input.as_ptr().cast(), input.len(), output.as_mut_ptr().cast(), output.len())
    }
}

/// Says what the kernel's two refusals mean. It gives `EINVAL` without DEVX, and unless `condition`.
pub(super) fn explain(error: Error, condition: &str) -> Error {
    match error.kind() {
        ErrorKind::Unsupported => error.because("the kernel or the device may lack DEVX"),
        ErrorKind::InvalidInput => {
            error.with_remedy(format!("check that {condition}, and open with `OpenFlags::DEVX`"))
        }
        _ => error,
    }
}
