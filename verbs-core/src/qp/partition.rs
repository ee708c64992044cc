//! A queue pair's partition. The device knows only a slot, whose key the subnet manager may change.

use super::{Qp, QpAttr, QpState};
use crate::defaults::choose_pkey;
use crate::device::LinkLayer;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::lock;

impl Qp {
    /// The move to INIT, with the port and the slot that the spec's partition has now.
    pub(crate) fn entering_partition(&self) -> Result<QpAttr> {
        Ok(QpAttr::to(QpState::INIT).port(self.port).pkey_index(self.pkey_slot()?))
    }

    /// Notes that the queue pair was started with `init`, and not moved by hand.
    pub(super) fn entered_partition(&self, init: &QpAttr) {
        lock(&self.control).chosen_pkey = init.pkey_index;
    }

    /// The slot to change to, if the table has changed since the queue pair was started.
    pub(super) fn moved_pkey(&self) -> Result<Option<u16>> {
        let Some(old) = lock(&self.control).chosen_pkey else { return Ok(None) };
        Ok(Some(self.pkey_slot()?).filter(|&new| new != old))
    }

    /// A queue pair that is ready to send cannot change its slot. If a partition was asked for, this
    /// refuses it once the slot holds another.
    pub(super) fn require_same_partition(&self) -> Result<()> {
        let (context, settings) = (self.context(), &self.spec.0);
        let wanted = settings.pkey.or(settings.inherited.pkey);
        let Some((wanted, slot)) = wanted.zip(lock(&self.control).chosen_pkey) else {
            return Ok(());
        };
        let now = context.read_pkey(self.port, slot)?;
        if now.is_in(wanted) {
            return Ok(());
        }
        let cause = format!(
            "the P_Key {wanted:#06x} has left slot {slot} of port {}, which now has {:#06x}",
            self.port, now.pkey
        );
        Err(context.error(ErrorKind::Unreachable, cause).with_remedy("create another QP"))
    }

    fn pkey_slot(&self) -> Result<u16> {
        let (context, settings) = (self.context(), &self.spec.0);
        if let Some(slot) = settings.pkey_index {
            return Ok(slot);
        }
        let is_named = settings.pkey.or(settings.inherited.pkey).is_some();
        // Only InfiniBand has more than one partition, and iWARP has no table at all.
        if self.link_layer != LinkLayer::INFINIBAND && !is_named || context.device().is_iwarp() {
            return Ok(0);
        }
        let port = context.query_port(self.port)?;
        match choose_pkey(context, &port, settings.pkey, &settings.inherited) {
            // The table is empty until a subnet manager fills it, and sysfs may be out of sight.
            Err(_) if !is_named => Ok(0),
            chosen => Ok(chosen?.value.index),
        }
    }
}
