//! Enhanced connection establishment (ECE): a vendor's transport options, on which both ends must agree.
//!
//! The options are opaque, so only a device can say what two sets of them have in common, and it says so
//! only by moving to RTR. A side can therefore settle a difference only if its peer will hear of the
//! result: if it connects before it gives out its endpoint. Where both endpoints are out, each side
//! sees the same two offers, and the one rule that both can follow alike is to take them if they are equal.

use super::{Qp, QpState, Transport};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::lock;
use crate::sys;

/// A vendor's transport options for a connection, such as mlx5's selective repeat.
///
/// [`negotiate_ece`](crate::QpSpec::negotiate_ece) has both ends agree on them.
#[doc(alias = "ibv_ece")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Ece {
    /// Whose options they are. mlx5 has its PCI vendor here, 0x15b3, and not the device's `vendor_id`.
    pub vendor_id: u32,
    /// The options, which only that vendor's devices understand. 0 is none.
    pub options: u32,
}

impl Ece {
    /// These options of this vendor.
    pub fn new(vendor_id: u32, options: u32) -> Self {
        Self { vendor_id, options }
    }

    /// Nothing, unless it has options.
    fn if_any(self) -> Option<Self> {
        (self.vendor_id != 0 && self.options != 0).then_some(self)
    }
}

/// What an [`Endpoint`](crate::Endpoint) says about [ECE](Ece).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EceTerms {
    /// What its queue pair can do. It was made before that was connected.
    Offer(Ece),
    /// What its queue pair has taken of the peer's offer. It was made after that was connected.
    Answer(Ece),
}

/// How far a queue pair has come.
#[derive(Default)]
pub(super) struct Negotiation {
    /// What the device can do. It is kept, because `ibv_set_ece` makes libmlx5 forget it.
    offer: Option<Ece>,
    /// An endpoint with the offer has been given out.
    has_offered: bool,
    /// What the connection has.
    agreed: Option<Ece>,
}

impl Negotiation {
    /// The queue pair has gone back to RESET.
    pub(super) fn restart(&mut self) {
        *self = Self { offer: self.offer, ..Self::default() };
    }

    /// What to ask the device for, given the peer's terms.
    fn choose(&self, peer: EceTerms) -> Option<Ece> {
        let own = self.offer?;
        match peer {
            EceTerms::Offer(theirs) if self.has_offered => (theirs == own).then_some(own),
            EceTerms::Offer(theirs) | EceTerms::Answer(theirs) => {
                theirs.if_any().filter(|theirs| theirs.vendor_id == own.vendor_id)
            }
        }
    }
}

impl Qp {
    /// The ECE options as the library last heard of them. A new queue pair has all that the device can
    /// do. After [`set_ece`](Self::set_ece) mlx5 gives 0, and after the next modify what it has taken.
    ///
    /// It does not tell whether a connection uses them, as [`negotiated_ece`](Self::negotiated_ece) does.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, pd, .. } = rig("mlx5:link=roce:ece=20000001");
    /// let qp = rdma_verbs::Qp::builder(&pd, Rc::new(), &ctx.create_cq(8)?).build()?;
    /// assert_eq!(qp.query_ece()?, rdma_verbs::Ece::new(0x15b3, 0x2000_0001));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Unsupported` from a provider without ECE. An mlx5 device without it gives the options 0 instead.
    #[doc(alias = "ibv_query_ece")]
    pub fn query_ece(&self) -> Result<Ece> {
        let query = self.context().verbs().ibv_query_ece.get()?;
        let (mut ece, _control) = (sys::ibv_ece::default(), lock(&self.control));
        // SAFETY: the queue pair is live, `ece` is a local, and the lock keeps out a modify.
        self.context().status("ibv_query_ece", || unsafe { query(self.raw(), &mut ece) })?;
        Ok(Ece::new(ece.vendor_id, ece.options))
    }

    /// Asks for ECE options at the next [`modify`](Self::modify), which should be the move to RTR.
    /// The peer must end up with the same.
    ///
    /// # Errors
    /// `Unsupported` if the device has no ECE, and `InvalidInput` if the options are another vendor's.
    #[doc(alias = "ibv_set_ece")]
    pub fn set_ece(&self, ece: Ece) -> Result<()> {
        let set = self.context().verbs().ibv_set_ece.get()?;
        let Ece { vendor_id, options } = ece;
        let (mut raw, _control) =
            (sys::ibv_ece { vendor_id, options, comp_mask: 0 }, lock(&self.control));
        // SAFETY: the queue pair is live, `raw` is a local, and the lock keeps out a modify.
        let result = self.context().status("ibv_set_ece", || unsafe { set(self.raw(), &mut raw) });
        result.map_err(|error| {
            let error =
                error.because(format_args!("options {options:#x} of vendor {vendor_id:#x}"));
            match error.kind() {
                ErrorKind::InvalidInput => {
                    error.with_remedy("`query_ece` gives the device's vendor")
                }
                _ => error,
            }
        })
    }

    /// The ECE options that [`connect`](Self::connect) has
    /// [agreed on](crate::QpSpec::negotiate_ece) with the peer, if any.
    pub fn negotiated_ece(&self) -> Option<Ece> {
        lock(&self.control).ece.agreed
    }

    /// Finds out what the device can do, if the spec asks for that.
    fn learn_ece(&self) -> Result<()> {
        let asks = self.spec.0.negotiate_ece && self.caps.transport == Transport::Rc;
        if !asks || lock(&self.control).ece.offer.is_some() {
            return Ok(());
        }
        let offer = match self.query_ece() {
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            answer => answer?.if_any(),
        };
        lock(&self.control).ece.offer = offer;
        Ok(())
    }

    /// What its endpoint says. The caller holds the route's lock.
    pub(super) fn ece_terms(&self) -> Result<Option<EceTerms>> {
        self.learn_ece()?;
        let mut control = lock(&self.control);
        let is_new = self.last_state(&control) < QpState::RTR && !control.managed;
        let ece = &mut control.ece;
        ece.has_offered |= is_new;
        Ok(match ece.has_offered {
            true => ece.offer.map(EceTerms::Offer),
            false => ece.agreed.map(EceTerms::Answer),
        })
    }

    /// Runs the move to RTR with the options that suit `peer`. The caller holds the route's lock.
    pub(super) fn with_ece(
        &self,
        peer: Option<EceTerms>,
        to_rtr: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(peer) = peer else { return to_rtr() };
        self.learn_ece()?;
        let Some(wanted) = lock(&self.control).ece.choose(peer) else { return to_rtr() };
        self.set_ece(wanted)?;
        if let Err(error) = to_rtr() {
            // libmlx5 would keep them for the next modify, whose peer may have no ECE.
            self.set_ece(Ece { options: 0, ..wanted })?;
            return Err(error.because(format_args!("with the ECE options {:#x}", wanted.options)));
        }
        let taken = self.query_ece()?.if_any();
        lock(&self.control).ece.agreed = taken;
        Ok(())
    }
}
