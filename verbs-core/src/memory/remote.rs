//! Descriptors of a peer's memory.

use std::fmt;
use std::ops::RangeBounds;

use super::resolve;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::{self, Fields, Record};

/// The rkey that lets a peer reach a memory region.
#[doc(alias = "rkey")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteKey(u32);

impl RemoteKey {
    /// Wraps a key that came by some other way, such as from a C peer.
    #[inline]
    pub const fn from_raw(key: u32) -> Self {
        Self(key)
    }

    /// The C value.
    #[inline]
    pub const fn raw(self) -> u32 {
        self.0
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({:#x})", self.0)
    }
}

/// A range of a peer's memory, and the rkey for it: the target of a read, a write or an atomic.
///
/// The owner gets it from [`Region::remote`](crate::Region::remote) and sends it over. A wrong one
/// is no danger on this side; the peer's device fails the request.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, .. } = pair();
/// let inbox = pd.alloc_region(8192, Access::REMOTE_WRITE)?;
/// let bytes = inbox.remote().to_bytes(); // which travel to the peer
///
/// let remote = RemoteRegion::from_bytes(&bytes)?;
/// worker.post(a, Op::write(pd.buf_from(b"second page")?, remote.slice(4096..)?), 0)?;
/// # next_done(&mut worker).result()?;
/// # assert_eq!(inbox.to_vec(4096..4102)?, b"second");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: u64,
    len: usize,
    key: RemoteKey,
}

impl RemoteRegion {
    /// Describes memory that a peer announced in its own format.
    ///
    /// # Errors
    /// `OutOfBounds` if the range passes the end of the address space.
    pub fn new(address: u64, len: usize, key: RemoteKey) -> Result<Self> {
        match address.checked_add(len as u64) {
            Some(_) => Ok(Self { address, len, key }),
            None => {
                let cause = format!("{len} bytes at {address:#x} overflow the address space");
                Err(Error::new(ErrorKind::OutOfBounds, cause))
            }
        }
    }

    pub(super) fn of_region(address: u64, len: usize, key: RemoteKey) -> Self {
        Self { address, len, key }
    }

    /// The address of the first byte, as the peer's device knows it.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The rkey.
    #[inline]
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// A range of this range.
    ///
    /// # Errors
    /// `OutOfBounds` if it is not within this one.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (start, len) = resolve(range, self.len)?;
        Ok(Self { address: self.address + start as u64, len, ..self })
    }
}

impl Record for RemoteRegion {
    const MAGIC: [u8; 4] = *b"RVMR";
    const NAME: &'static str = "remote region";

    fn encode(&self, body: &mut Vec<u8>) {
        body.extend(self.address.to_be_bytes());
        body.extend((self.len as u64).to_be_bytes());
        body.extend(self.key.0.to_be_bytes());
    }

    fn decode(body: &mut Fields<'_>) -> Result<Self, String> {
        let address = u64::from_be_bytes(body.take()?);
        let len = u64::from_be_bytes(body.take()?).try_into().map_err(|_| "it is too long")?;
        let key = RemoteKey(u32::from_be_bytes(body.take()?));
        Self::new(address, len, key).map_err(|error| error.to_string())
    }
}

wire::codec!(RemoteRegion);
