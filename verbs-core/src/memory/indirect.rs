//! Regions whose bytes lie in other regions, behind a key that a provider crate makes.
//!
//! The device counts no references from such a key to the regions below it, and lets the key's own
//! rights decide. [`KeyParts`] makes up for both.

use std::fmt;
use std::sync::Arc;

use super::{Access, Region, RegionSlice};
use crate::domain::{Pd, PdCore};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::{Handle, ObjectId};

const RIGHTS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// How many indirect keys may lie on top of each other.
const MAX_LEVELS: u8 = 2;

/// What an indirect key must keep alive. Every region here is of its domain, and has all its rights.
pub struct KeyParts {
    regions: Vec<Region>,
    pd: Arc<PdCore>,
    access: Access,
    /// The key's own level, and those of the keys below it.
    levels: u8,
}

impl KeyParts {
    /// Starts a key of `pd` that is to give `access`.
    ///
    /// # Errors
    /// `InvalidInput` if `access` has more than rights.
    pub fn new(pd: &Pd, access: Access) -> Result<Self> {
        let (pd, others) = (Arc::clone(pd.core()), access - RIGHTS);
        if !others.is_empty() {
            let cause = format!("an indirect key takes only the four rights, and not {others}");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        }
        Ok(Self { regions: Vec::new(), pd, access: access.with_implied(), levels: 1 })
    }

    /// The key's rights, implied ones included.
    pub fn access(&self) -> Access {
        self.access
    }

    pub(super) fn keys(&self) -> ObjectId {
        self.pd.keys
    }

    pub(super) fn levels(&self) -> u8 {
        self.levels
    }

    /// Checks and keeps the region of the key's `index`-th part. Returns the part's address and lkey.
    ///
    /// # Errors
    /// `WrongDomain`, `PermissionDenied` if the region lacks one of the key's rights, and `Unsupported`
    /// if it is paged on demand or has too many levels.
    pub fn add(&mut self, index: usize, part: RegionSlice<'_>) -> Result<(u64, u32)> {
        let refuse = |kind, why: &str| self.pd.context().error(kind, format!("part {index} {why}"));
        let region = part.region;
        let Some(below) = region.levels_in(self.keys()) else {
            return Err(refuse(ErrorKind::WrongDomain, "belongs to another protection domain"));
        };
        let lacking = self.access - region.access();
        if !lacking.is_empty() {
            return Err(refuse(ErrorKind::PermissionDenied, &format!("lacks {lacking}"))
                .with_remedy("register each region with every right that the key is to give"));
        }
        if region.access().contains(Access::ON_DEMAND) {
            return Err(refuse(ErrorKind::Unsupported, "is paged on demand"));
        }
        if below >= MAX_LEVELS {
            let why = format!("is a key over keys, and keys have at most {MAX_LEVELS} levels");
            return Err(refuse(ErrorKind::Unsupported, &why));
        }
        self.levels = self.levels.max(below + 1);
        self.regions.push(region.clone());
        Ok((part.address, part.lkey()))
    }
}

impl fmt::Debug for KeyParts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.regions).finish()
    }
}

/// A provider's key object, of whatever C type.
pub(super) trait IndirectKey: Send + Sync {
    fn parts(&self) -> &KeyParts;

    fn close(self: Box<Self>) -> Result<()>;
}

impl<T> IndirectKey for Handle<T, KeyParts> {
    fn parts(&self) -> &KeyParts {
        self.parents()
    }

    fn close(self: Box<Self>) -> Result<()> {
        Handle::close(*self)
    }
}

/// The region of an indirect key: `len` bytes from address 0, which the CPU cannot access.
///
/// # Safety
/// `number` is the lkey and the rkey of `key`. Until `key` is destroyed it has the rights of its parts,
/// and reaches `len` bytes, all within the ranges that [`KeyParts::add`] was given. `len` is not 0.
pub unsafe fn region_of_key<T: 'static>(
    key: Handle<T, KeyParts>,
    number: u32,
    len: usize,
) -> Region {
    Region::indirect(Box::new(key), number, len)
}
