//! One `RDMA_VERBS_IOCTL`: a header, and attributes that point into the library's memory.

use std::cell::Cell;
use std::mem::offset_of;
use std::os::fd::OwnedFd;

use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::dma::{Dma, Rights};
use crate::sys::{Reply, require};

pub(crate) struct Call {
    /// The handle of the context whose descriptor was used.
    pub context: u32,
    pub object: u16,
    pub method: u16,
    pub driver_id: u32,
    memory: Dma,
    attributes: Vec<ib_uverbs_attr>,
    /// A descriptor that the library gets if the command succeeds, and the channel that it is.
    pub new_fd: Cell<Option<(OwnedFd, Option<u32>)>>,
}

impl Call {
    pub fn read(context: u32, address: u64) -> Reply<Self> {
        const HEADER: usize = size_of::<ib_uverbs_ioctl_hdr>();
        let header = ib_uverbs_ioctl_hdr::read(&copy_in(address, HEADER)?);
        let len = place_of(header.num_attrs.into());
        require(usize::from(header.length) == len && len <= 4096, libc::EINVAL)?;
        require(header._reserved1 == 0 && header._reserved2 == 0, libc::EPROTONOSUPPORT)?;
        let (memory, bytes) =
            (Dma::pin(address, len as u64, Rights::Write)?, copy_in(address, len)?);
        let call = Self {
            context,
            object: header.object_id,
            method: header.method_id,
            driver_id: header.driver_id,
            memory,
            attributes: bytes[HEADER..]
                .chunks(size_of::<ib_uverbs_attr>())
                .map(Plain::read)
                .collect(),
            new_fd: Cell::new(None),
        };
        let well_formed = |(index, attribute): (usize, &ib_uverbs_attr)| {
            attribute.flags & !(UVERBS_ATTR_F_MANDATORY | UVERBS_ATTR_F_VALID_OUTPUT) == 0
                && call.find(attribute.attr_id).is_ok_and(|(first, _)| first == place_of(index))
        };
        require(call.attributes.iter().enumerate().all(well_formed), libc::EINVAL)?;
        Ok(call)
    }

    /// An attribute, and its place in the command.
    fn find(&self, id: u16) -> Reply<(usize, &ib_uverbs_attr)> {
        let index = self.attributes.iter().position(|attribute| attribute.attr_id == id);
        index.map(|index| (place_of(index), &self.attributes[index])).ok_or(libc::EINVAL)
    }

    pub fn has(&self, id: u16) -> bool {
        self.find(id).is_ok()
    }

    /// Refuses mandatory attributes other than the driver data and the common ones up to `last`.
    pub fn understood_up_to(&self, last: u16) -> Reply {
        let known = |id| id <= last || id == UVERBS_ATTR_UHW_IN || id == UVERBS_ATTR_UHW_OUT;
        let fine = |a: &ib_uverbs_attr| known(a.attr_id) || a.flags & UVERBS_ATTR_F_MANDATORY == 0;
        require(self.attributes.iter().all(fine), libc::EPROTONOSUPPORT)
    }

    /// The size of an input, or the room for an output; 0 if it is absent.
    pub fn len(&self, id: u16) -> usize {
        self.find(id).map_or(0, |(_, attribute)| attribute.len.into())
    }

    /// Up to 8 bytes sit in the attribute itself.
    pub fn input_bytes(&self, id: u16) -> Reply<Vec<u8>> {
        let (_, attribute) = self.find(id)?;
        match attribute.len.into() {
            len @ ..=8 => Ok(attribute.data.bytes()[..len].to_vec()),
            len => copy_in(attribute.data, len),
        }
    }

    pub fn input<T: Plain>(&self, id: u16) -> Reply<T> {
        self.input_bytes(id).map(|bytes| T::read(&bytes))
    }

    /// The request of a write command.
    pub fn request<T: Plain>(&self) -> Reply<T> {
        self.input(UVERBS_ATTR_CORE_IN)
    }

    /// Answers a write command.
    pub fn respond(&self, response: &impl Plain) -> Reply {
        self.output(UVERBS_ATTR_CORE_OUT, response.bytes())
    }

    pub fn number(&self, id: u16) -> Reply<u64> {
        match self.len(id) {
            4 => self.input::<u32>(id).map(Into::into),
            8 => self.input(id),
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
        self.find(id)?.1.data.try_into().map_err(|_| libc::EINVAL)
    }

    /// Returns a new object's handle, or a file descriptor.
    pub fn set_handle(&self, id: u16, handle: u32) -> Reply {
        self.memory.write(
            self.find(id)?.0 + offset_of!(ib_uverbs_attr, data),
            &u64::from(handle).to_ne_bytes(),
        );
        Ok(())
    }

    /// Fills an output with as much of `bytes` as fits, and zeroes after that.
    pub fn output(&self, id: u16, bytes: &[u8]) -> Reply {
        let (at, attribute) = self.find(id)?;
        let mut bytes = bytes.to_vec();
        bytes.resize(self.len(id), 0);
        Dma::pin(attribute.data, bytes.len() as u64, Rights::Write)?.write(0, &bytes);
        let flags = attribute.flags | UVERBS_ATTR_F_VALID_OUTPUT;
        self.memory.write(at + offset_of!(ib_uverbs_attr, flags), flags.bytes());
        Ok(())
    }

    pub fn output_if_asked(&self, id: u16, bytes: &[u8]) -> Reply {
        if self.has(id) { self.output(id, bytes) } else { Ok(()) }
    }

    /// The vendor's request, which must have at least `least` bytes.
    pub fn driver_request<T: Plain>(&self, least: usize) -> Reply<T> {
        require(self.len(UVERBS_ATTR_UHW_IN) >= least, libc::EINVAL)?;
        if self.has(UVERBS_ATTR_UHW_IN) { self.input(UVERBS_ATTR_UHW_IN) } else { Ok(T::read(&[])) }
    }

    /// The vendor's request, of a kind that has never grown.
    pub fn whole_driver_request<T: Plain>(&self) -> Reply<T> {
        self.driver_request(size_of::<T>())
    }

    /// The room for the vendor's response.
    pub fn driver_room(&self) -> usize {
        self.len(UVERBS_ATTR_UHW_OUT)
    }

    pub fn driver_output(&self, bytes: &[u8]) -> Reply {
        self.output_if_asked(UVERBS_ATTR_UHW_OUT, bytes)
    }
}

/// Where in a command the attribute with this index starts.
fn place_of(index: usize) -> usize {
    size_of::<ib_uverbs_ioctl_hdr>() + index * size_of::<ib_uverbs_attr>()
}

pub(crate) fn copy_in(address: u64, len: usize) -> Reply<Vec<u8>> {
    let mut bytes = Vec::new();
    Dma::pin(address, len as u64, Rights::Read)?.append_to(0, len, &mut bytes);
    Ok(bytes)
}
