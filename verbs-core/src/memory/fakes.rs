//! Memory that is not registered, for tests that have no device.

use super::header::{Header, HeaderArray};
use super::{Access, Buf, Region};
use crate::handle::ObjectId;
use crate::qp::Sge;

impl Buf {
    /// A full buffer of the protection domain `keys`, in no pool.
    pub(crate) fn fake(keys: ObjectId, bytes: &'static mut [u8]) -> Self {
        let capacity = bytes.len() as u32;
        let sge = Sge::new(bytes.as_mut_ptr().expose_provenance() as u64, capacity, 0);
        let (header, mut owners) =
            (Header { sge, capacity, keys, next: None, pool: None, whole: None }, Vec::new());
        // SAFETY: the header and the bytes live for ever, and are this buffer's alone.
        unsafe {
            std::mem::forget(HeaderArray::new(vec![header], &mut owners));
            Self::new(owners.remove(0))
        }
    }
}

impl Region {
    /// A region of the protection domain `keys` that the CPU cannot access.
    pub(crate) fn fake(keys: ObjectId, address: u64, len: usize, access: Access) -> Self {
        Self::view(Box::new(()), keys, (address, len), 0, access)
    }
}
