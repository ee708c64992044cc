//! P_Keys: the partitions that a port is a member of.

use super::{Context, PortAttr};
use crate::error::{ErrorExt, ErrorKind, Result};

/// The bit of a P_Key that makes a full member. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

/// A used slot of a port's partition table. The subnet manager can change the table at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PkeyEntry {
    /// The slot.
    pub index: u16,
    /// The partition key, with its membership bit.
    pub pkey: u16,
}

impl PkeyEntry {
    /// Whether the port is a full member. Two limited members cannot reach each other.
    pub fn is_full_member(self) -> bool {
        self.pkey & FULL_MEMBER != 0
    }

    /// Whether `pkey` names the same partition, as a member of either kind.
    pub(crate) fn is_in(self, pkey: u16) -> bool {
        (self.pkey ^ pkey) & !FULL_MEMBER == 0
    }
}

/// Refuses the two values that stand for an empty slot.
pub(crate) fn require_partition(pkey: u16) -> Result<u16, &'static str> {
    if pkey & !FULL_MEMBER == 0 { Err("0 and 0x8000 name no partition") } else { Ok(pkey) }
}

impl Context {
    /// The partition key in a slot of the port's table.
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port, or its table no such slot.
    #[doc(alias = "ibv_query_pkey")]
    pub fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        let slots = self.query_port(port)?.pkey_tbl_len;
        if index >= slots {
            let cause = format!("port {port} has {slots} partition keys, so none in slot {index}");
            return Err(self.error(ErrorKind::InvalidInput, cause));
        }
        Ok(self.read_pkey(port, index)?.pkey)
    }

    /// The used slots of a port's partition table, as it is now.
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port.
    pub fn pkeys(&self, port: u8) -> Result<Vec<PkeyEntry>> {
        self.pkeys_of(&self.query_port(port)?).collect()
    }

    /// The port's entry for the partition of `pkey`, whose top bit does not matter. If the port is
    /// both a full and a limited member, it is the full one.
    ///
    /// # Errors
    /// `Unreachable` if the port is not in that partition. `InvalidInput` for the keys 0 and `0x8000`,
    /// and if the device has no such port.
    #[doc(alias = "ibv_get_pkey_index")]
    pub fn find_pkey(&self, port: u8, pkey: u16) -> Result<PkeyEntry> {
        self.find_pkey_of(&self.query_port(port)?, pkey)
    }

    pub(crate) fn find_pkey_of(&self, port: &PortAttr, pkey: u16) -> Result<PkeyEntry> {
        require_partition(pkey).map_err(|cause| self.error(ErrorKind::InvalidInput, cause))?;
        if let Some(entry) = self.best_pkey(port, |entry| entry.is_in(pkey))? {
            return Ok(entry);
        }
        let used = self.pkeys_of(port).flatten().map(|entry| format!("{:#06x}", entry.pkey));
        let (number, used) = (port.port, used.collect::<Vec<_>>().join(", "));
        let cause = format!("port {number} has no P_Key {pkey:#06x}, only [{used}]");
        let error = self.error(ErrorKind::Unreachable, cause);
        Err(error.with_remedy("have the subnet manager add the port to that partition"))
    }

    /// The first full membership that is `wanted`, or else the first limited one.
    pub(crate) fn best_pkey(
        &self,
        port: &PortAttr,
        wanted: impl Fn(PkeyEntry) -> bool,
    ) -> Result<Option<PkeyEntry>> {
        let mut limited = None;
        for entry in self.pkeys_of(port) {
            match entry? {
                entry if !wanted(entry) => {}
                entry if entry.is_full_member() => return Ok(Some(entry)),
                entry => limited = limited.or(Some(entry)),
            }
        }
        Ok(limited)
    }

    /// Each slot is a file in sysfs, so they are read one by one.
    fn pkeys_of(&self, port: &PortAttr) -> impl Iterator<Item = Result<PkeyEntry>> {
        let slots = (0..port.pkey_tbl_len).map(|index| self.read_pkey(port.port, index));
        slots.filter(|slot| !slot.as_ref().is_ok_and(|entry| entry.is_in(0)))
    }

    pub(crate) fn read_pkey(&self, port: u8, index: u16) -> Result<PkeyEntry> {
        let (query, mut pkey) = (self.verbs().ibv_query_pkey.get()?, 0);
        // SAFETY: the context is live and `pkey` is a local.
        self.status("ibv_query_pkey", || unsafe {
            query(self.raw(), port, index.into(), &mut pkey)
        })?;
        Ok(PkeyEntry { index, pkey: u16::from_be(pkey) })
    }
}
