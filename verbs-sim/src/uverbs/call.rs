//! One `RDMA_VERBS_IOCTL`: a header, and attributes that point into the library's memory.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use crate::dma::{Dma, Rights};
use crate::sys::{Fields, Reply, require};

const HEADER: usize = 24;
const ATTRIBUTE: usize = 16;
const MANDATORY: u16 = 1;
const VALID_OUTPUT: u16 = 2;
/// The attributes that carry the vendor's request and response.
const DRIVER_IN: u16 = 0x1000;
const DRIVER_OUT: u16 = 0x1001;

pub(crate) struct Call {
    /// The handle of the context whose descriptor was used.
    pub context: u32,
    pub object: u16,
    pub method: u16,
    pub driver_id: u32,
    memory: Dma,
    bytes: Vec<u8>,
    /// A descriptor that the library gets if the command succeeds, and the channel that it is.
    pub new_fd: Cell<Option<(OwnedFd, Option<u32>)>>,
}

impl Call {
    pub fn read(context: u32, address: u64) -> Reply<Self> {
        let header = copy_in(address, HEADER)?;
        let len = HEADER + ATTRIBUTE * usize::from(header.u16(6));
        require(usize::from(header.u16(0)) == len && len <= 4096, libc::EINVAL)?;
        require(header.u64(8) == 0 && header.u32(20) == 0, libc::EPROTONOSUPPORT)?;
        let call = Self {
            context,
            object: header.u16(2),
            method: header.u16(4),
            driver_id: header.u32(16),
            memory: Dma::pin(address, len as u64, Rights::Write)?,
            bytes: copy_in(address, len)?,
            new_fd: Cell::new(None),
        };
        let well_formed = |at| {
            let flags = call.bytes.u16(at + 4);
            flags & !(MANDATORY | VALID_OUTPUT) == 0 && call.find(call.bytes.u16(at)) == Ok(at)
        };
        require(call.attributes().all(well_formed), libc::EINVAL)?;
        Ok(call)
    }

    fn attributes(&self) -> impl Iterator<Item = usize> + use<> {
        (HEADER..self.bytes.len()).step_by(ATTRIBUTE)
    }

    fn find(&self, id: u16) -> Reply<usize> {
        self.attributes().find(|&at| self.bytes.u16(at) == id).ok_or(libc::EINVAL)
    }

    pub fn has(&self, id: u16) -> bool {
        self.find(id).is_ok()
    }

    /// Refuses mandatory attributes other than the driver data and the common ones up to `last`.
    pub fn understood_up_to(&self, last: u16) -> Reply {
        let known = |id| id <= last || id == DRIVER_IN || id == DRIVER_OUT;
        let fine = |at| known(self.bytes.u16(at)) || self.bytes.u16(at + 4) & MANDATORY == 0;
        require(self.attributes().all(fine), libc::EPROTONOSUPPORT)
    }

    /// The size of an input, or the room for an output; 0 if it is absent.
    pub fn len(&self, id: u16) -> usize {
        self.find(id).map_or(0, |at| self.bytes.u16(at + 2).into())
    }

    /// An input. Up to 8 bytes sit in the attribute itself.
    pub fn input(&self, id: u16) -> Reply<Vec<u8>> {
        let data = self.find(id)? + 8;
        match self.len(id) {
            len @ ..=8 => Ok(self.bytes[data..data + len].to_vec()),
            len => copy_in(self.bytes.u64(data), len),
        }
    }

    pub fn number(&self, id: u16) -> Reply<u64> {
        match self.input(id)? {
            bytes if bytes.len() == 4 => Ok(bytes.u32(0).into()),
            bytes if bytes.len() == 8 => Ok(bytes.u64(0)),
            _ => Err(libc::EINVAL),
        }
    }

    pub fn number32(&self, id: u16) -> Reply<u32> {
        self.number(id)?.try_into().map_err(|_| libc::EINVAL)
    }

    /// An optional input of flags.
    pub fn flags(&self, id: u16) -> Reply<u32> {
        if self.has(id) { self.number32(id) } else { Ok(0) }
    }

    /// An object's handle, or a file descriptor.
    pub fn handle(&self, id: u16) -> Reply<u32> {
        self.bytes.u64(self.find(id)? + 8).try_into().map_err(|_| libc::EINVAL)
    }

    /// Returns a new object's handle, or a file descriptor.
    pub fn set_handle(&self, id: u16, handle: u32) -> Reply {
        self.memory.write(self.find(id)? + 8, &u64::from(handle).to_ne_bytes());
        Ok(())
    }

    /// Fills an output with as much of `bytes` as fits, and zeroes after that.
    pub fn output(&self, id: u16, bytes: &[u8]) -> Reply {
        let at = self.find(id)?;
        let mut bytes = bytes.to_vec();
        bytes.resize(self.len(id), 0);
        Dma::pin(self.bytes.u64(at + 8), bytes.len() as u64, Rights::Write)?.write(0, &bytes);
        self.memory.write(at + 4, &(self.bytes.u16(at + 4) | VALID_OUTPUT).to_ne_bytes());
        Ok(())
    }

    pub fn output_if_asked(&self, id: u16, bytes: &[u8]) -> Reply {
        if self.has(id) { self.output(id, bytes) } else { Ok(()) }
    }

    /// The vendor's request, which must have at least `least` bytes.
    pub fn driver_input(&self, least: usize) -> Reply<Vec<u8>> {
        require(self.len(DRIVER_IN) >= least, libc::EINVAL)?;
        if self.has(DRIVER_IN) { self.input(DRIVER_IN) } else { Ok(Vec::new()) }
    }

    /// The room for the vendor's response.
    pub fn driver_room(&self) -> usize {
        self.len(DRIVER_OUT)
    }

    pub fn driver_output(&self, bytes: &[u8]) -> Reply {
        self.output_if_asked(DRIVER_OUT, bytes)
    }
}

pub(crate) fn copy_in(address: u64, len: usize) -> Reply<Vec<u8>> {
    let mut bytes = Vec::new();
    Dma::pin(address, len as u64, Rights::Read)?.append_to(0, len, &mut bytes);
    Ok(bytes)
}
