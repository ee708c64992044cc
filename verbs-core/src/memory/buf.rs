//! Exclusive registered memory, which moves into a request and comes back with its completion.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, io};

use super::header::{Header, OwnedHeader};
use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::qp::Sge;

/// Registered host memory that only its holder can touch. It derefs to its first `len` bytes.
///
/// Posting moves it into the [`Worker`](crate::Worker), and the request's [`Done`](crate::Done)
/// gives it back. No peer can reach it. Dropping returns it to its pool.
///
/// A send, a write or a read uses its length. A receive may fill its whole capacity, and sets the
/// length to what arrived.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// # worker.recv(b, pd.alloc_buf(64)?, 0)?;
/// use std::io::Write;
///
/// let mut buf = pd.alloc_buf(64)?;
/// buf.clear();
/// write!(buf, "request {}", 7)?;
/// assert_eq!((&buf[..], buf.capacity()), (&b"request 7"[..], 64));
/// worker.post(a, Op::send(buf), 1)?;
/// # for _ in 0..2 { assert_eq!(next_done(&mut worker).data(), b"request 7"); }
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// It cannot be touched while it is in a request:
///
/// ```compile_fail,E0382
/// # use verbs_core::prelude::*;
/// fn touch_after_post(worker: &mut Worker, qp: QpId, buf: Buf) -> u8 {
///     let _ = worker.post(qp, Op::send(buf), 0);
///     buf[0] // the buffer belongs to the request now
/// }
/// ```
pub struct Buf(ManuallyDrop<OwnedHeader>);

impl Buf {
    /// # Safety
    /// The header's invariant holds, with `pool` or `whole` set.
    pub(super) unsafe fn new(header: OwnedHeader) -> Self {
        Self(ManuallyDrop::new(header))
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Sets the length, up to the capacity. Bytes that come into view are as they were left.
    ///
    /// # Errors
    /// `OutOfBounds` beyond the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        self.fill_to(len as u32);
        Ok(())
    }

    /// Sets the length to 0.
    #[inline]
    pub fn clear(&mut self) {
        self.fill_to(0);
    }

    /// Replaces the contents and the length with those of `bytes`.
    ///
    /// # Errors
    /// `OutOfBounds` if they exceed the capacity. The buffer is unchanged then.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len()).map(|()| self.copy_from_slice(bytes))
    }

    /// Cuts the capacity in two: this buffer keeps the bytes before `at`, and the result has the rest.
    /// The length is divided in the same place. Nothing is copied, and a header is allocated for each part.
    ///
    /// The parts are buffers like any other, and can be in different requests. They return to the pool
    /// as one, when the last is dropped. Cut at a multiple of 64 if the device is to write one while the
    /// CPU uses the other: sharing a cache line is correct, but slow.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { pd, .. } = rig("mlx5");
    /// let mut header = pd.buf_from(b"head|body")?;
    /// let body = header.split_off(5)?;
    /// assert_eq!((&header[..], &body[..]), (&b"head|"[..], &b"body"[..]));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` if `at` is more than the capacity.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        if at > self.capacity() {
            return Err(self.too_small(at));
        }
        let (sge, keys, at) = (self.sge(), self.keys(), at as u32);
        let part = |start: u32, capacity: u32, whole: Option<Arc<Self>>| {
            let len = sge.len().saturating_sub(start).min(capacity);
            let sge = Sge::new(sge.address() + u64::from(start), len, sge.lkey());
            let header = Header { sge, capacity, keys, next: None, pool: None, whole };
            Self(ManuallyDrop::new(OwnedHeader::boxed(header)))
        };
        let rest = self.0.capacity - at;
        if self.0.whole.is_none() {
            // The pool's header must go back as it is, so it gives way to one of a part.
            let whole = std::mem::replace(self, part(0, at, None));
            self.0.whole = Some(Arc::new(whole));
        }
        self.0.capacity = at;
        self.fill_to(sge.len());
        Ok(part(at, rest, self.0.whole.clone()))
    }

    /// The first `len` bytes, as the raw tier takes them.
    #[inline]
    pub fn sge(&self) -> Sge {
        self.0.sge
    }

    /// The whole capacity, for a receive.
    #[inline]
    pub(crate) fn whole(&self) -> Sge {
        Sge::new(self.0.sge.address(), self.0.capacity, self.0.sge.lkey())
    }

    #[inline]
    pub(crate) fn keys(&self) -> ObjectId {
        self.0.keys
    }

    /// Sets the length to `len` or the capacity, whichever is less, and returns it.
    #[inline]
    fn fill_to(&mut self, len: u32) -> u32 {
        let len = len.min(self.0.capacity);
        self.0.sge = Sge::new(self.0.sge.address(), len, self.0.sge.lkey());
        len
    }

    /// Sets the length, unless that is more than the capacity.
    #[inline]
    pub(crate) fn try_fill_to(&mut self, len: u32) -> bool {
        len <= self.0.capacity && self.fill_to(len) == len
    }

    #[cold]
    fn too_small(&self, len: usize) -> Error {
        let cause = format!("{len} bytes do not fit a buffer of {}", self.capacity());
        Error::new(ErrorKind::OutOfBounds, cause)
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0.sge.address() as usize)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the header's invariant. No request has the buffer, or we would not.
        unsafe { std::slice::from_raw_parts(self.start(), self.0.sge.len() as usize) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is the bytes' only owner.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.0.sge.len() as usize) }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends, up to the capacity.
impl io::Write for Buf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = self.len();
        let count = bytes.len().min(self.capacity() - start);
        self.fill_to((start + count) as u32);
        self[start..].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let mut header = unsafe { ManuallyDrop::take(&mut self.0) };
        // The header lies in the pool's memory, which `pool` keeps until the header is back.
        match header.pool.take() {
            Some(pool) => pool.put(header),
            None => header.free_if_boxed(),
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} of {} bytes)", self.len(), self.capacity())
    }
}

/// A list of [`Buf`]s, for gathering a send or scattering a receive. It never allocates.
///
/// As an iterator it gives the buffers up, first to last.
#[derive(Default)]
#[repr(transparent)]
pub struct Bufs(Option<Buf>);

impl Bufs {
    /// An empty list.
    #[inline]
    pub const fn new() -> Self {
        Self(None)
    }

    /// Adds a buffer at the end, in time proportional to the list's length.
    pub fn push(&mut self, buf: Buf) {
        self.append(buf.into());
    }

    /// Whether there is no buffer.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The buffers, first to last.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Buf> {
        std::iter::successors(self.0.as_ref(), |buf| buf.0.next.as_ref())
    }

    #[inline]
    pub(crate) fn first_mut(&mut self) -> Option<&mut Buf> {
        self.0.as_mut()
    }

    /// The buffer, if there is exactly one.
    #[inline]
    pub(crate) fn only(&self) -> Option<&Buf> {
        self.0.as_ref().filter(|buf| buf.0.next.is_none())
    }

    #[inline]
    pub(crate) fn append(&mut self, mut other: Self) {
        let mut link = &mut self.0;
        while let Some(buf) = link {
            link = &mut buf.0.next;
        }
        *link = other.0.take();
    }

    /// Sets the lengths to cover the first `len` bytes of the capacities. False if they have fewer.
    #[inline]
    pub(crate) fn fill_to(&mut self, mut len: u32) -> bool {
        let mut link = &mut self.0;
        while let Some(buf) = link {
            len -= buf.fill_to(len);
            link = &mut buf.0.next;
        }
        len == 0
    }

    /// The buffers' whole capacities, whatever their lengths.
    pub(crate) fn capacities_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.iter().map(|buf| {
            // SAFETY: the header's invariant, and the list is borrowed exclusively.
            unsafe { std::slice::from_raw_parts_mut(buf.start(), buf.capacity()) }
        })
    }

    /// Scatters `bytes` over the capacities, and sets the lengths. False if they do not fit.
    #[inline]
    pub(crate) fn fill_with(&mut self, mut bytes: &[u8]) -> bool {
        let mut link = &mut self.0;
        while let Some(buf) = link {
            let len = buf.fill_to(bytes.len() as u32) as usize;
            // SAFETY: the length is within both, and `bytes` cannot be of a buffer that is borrowed
            // exclusively.
            unsafe { buf.start().copy_from_nonoverlapping(bytes.as_ptr(), len) };
            if len == bytes.len() && buf.0.next.is_none() {
                return true;
            }
            (bytes, link) = (&bytes[len..], &mut buf.0.next);
        }
        bytes.is_empty()
    }
}

impl From<Buf> for Bufs {
    #[inline]
    fn from(buf: Buf) -> Self {
        Self(Some(buf))
    }
}

impl<const N: usize> From<[Buf; N]> for Bufs {
    fn from(bufs: [Buf; N]) -> Self {
        bufs.into_iter().collect()
    }
}

impl FromIterator<Buf> for Bufs {
    fn from_iter<I: IntoIterator<Item = Buf>>(bufs: I) -> Self {
        let mut list = Self::new();
        let mut link = &mut list.0;
        for buf in bufs {
            link = &mut link.insert(buf).0.next;
        }
        list
    }
}

impl Iterator for Bufs {
    type Item = Buf;

    #[inline]
    fn next(&mut self) -> Option<Buf> {
        let mut first = self.0.take()?;
        if first.0.next.is_some() {
            // The field is `None` now, so nothing needs dropping. Saying so saves 1 instruction a report.
            std::mem::forget(std::mem::replace(&mut self.0, first.0.next.take()));
        }
        Some(first)
    }
}

impl Drop for Bufs {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_each(first: Buf) {
            ManuallyDrop::new(Bufs::from(first)).by_ref().for_each(drop);
        }
        if let Some(first) = self.0.take() {
            drop_each(first);
        }
    }
}

impl fmt::Debug for Bufs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
