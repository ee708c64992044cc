//! Choosing the local GID.

use std::cmp::Reverse;
use std::net::SocketAddr;

use super::Chosen;
use super::environment::{GID_SUBNET, Inherited};
use super::namespace::{Candidate, Namespace, Standing};
use crate::device::{Context, Gid, GidEntry, GidSelector, GidType, PortAttr};
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// What is known and wanted when a GID is chosen.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wanted<'a> {
    selector: Option<&'a GidSelector>,
    /// The selector is the operator's, not the program's.
    is_inherited: bool,
    /// The local address of a socket that reaches the peer.
    pub(crate) hint: Option<SocketAddr>,
    pub(crate) peer: Option<Gid>,
}

impl<'a> Wanted<'a> {
    pub(crate) fn new(own: Option<&'a GidSelector>, inherited: &'a Inherited) -> Self {
        let selector = own.or(inherited.gid_subnet.as_ref());
        Self { selector, is_inherited: own.is_none() && selector.is_some(), ..Self::default() }
    }

    pub(super) fn has_selector(&self) -> bool {
        self.selector.is_some()
    }
}

/// A port's GIDs as they are now. It serves one choice, and is not kept.
pub(crate) struct GidTable<'a> {
    context: &'a Context,
    port: u8,
    is_roce: bool,
    candidates: Vec<Candidate>,
    namespace: Option<Namespace>,
}

impl<'a> GidTable<'a> {
    pub(crate) fn read(context: &'a Context, port: &PortAttr) -> Result<Self> {
        let (mut entries, is_roce) = (context.gids_of(port)?, context.is_roce(port));
        // An address handle has eight bits for the slot.
        entries.retain(|entry| entry.index <= u8::MAX.into());
        let namespace = if is_roce { Namespace::read(&entries) } else { Ok(None) };
        let mut namespace = namespace.map_err(|error| {
            let error = Error::from_io("socket", &error).with_device(context.name());
            error.because("choosing a GID takes a descriptor, to read the host's addresses")
        })?;
        let judge = |entry| match &mut namespace {
            Some(namespace) => namespace.judge(entry),
            None => Candidate::from(entry),
        };
        let candidates = entries.into_iter().map(judge).collect();
        Ok(Self { context, port: port.port, is_roce, candidates, namespace })
    }

    /// The entries of this namespace whose interfaces are up.
    pub(crate) fn usable(&self) -> impl Iterator<Item = &GidEntry> {
        let usable = self.candidates.iter().filter(|found| found.standing == Standing::Usable);
        usable.map(|found| &found.entry)
    }

    /// Where `old` is now. VLANs share addresses, so it keeps its interface if it can.
    pub(crate) fn follow(&self, old: &GidEntry) -> Option<&GidEntry> {
        let is_same = |new: &&Candidate| {
            (new.entry.gid, new.entry.gid_type) == (old.gid, old.gid_type)
                && (new.entry.ifindex == old.ifindex || self.may_take(new))
        };
        let same = self.candidates.iter().filter(is_same);
        let best = same.min_by_key(|new| (new.entry.ifindex != old.ifindex, new.standing));
        best.map(|new| &new.entry)
    }

    /// Whether no entry has a better standing than `entry`.
    pub(crate) fn is_among_the_best(&self, entry: &GidEntry) -> bool {
        let best = self.candidates.iter().map(|candidate| candidate.standing).min();
        Some(self.standing(entry)) == best
    }

    pub(super) fn standing(&self, entry: &GidEntry) -> Standing {
        let found = self.candidates.iter().find(|candidate| candidate.entry == *entry);
        found.map_or(Standing::Foreign, |candidate| candidate.standing)
    }

    /// The entry most likely to reach the peer, or `None` if the table is empty.
    pub(crate) fn choose(&self, wanted: Wanted<'_>) -> Result<Option<&GidEntry>> {
        let mut field = self.selected(wanted)?;
        keep_least(&mut field, |(candidate, _)| candidate.standing);
        if self.is_roce {
            keep_least(&mut field, |(candidate, _)| mismatch(&candidate.entry, wanted.peer));
            if let Some(peer) = wanted.peer {
                self.keep_those_that_reach(&mut field, peer);
            }
        }
        let best = field.into_iter().min_by_key(|&(Candidate { entry, .. }, rank)| {
            let is_hinted = wanted.hint.is_some_and(|hint| entry.has_address(hint));
            let kind = self.is_roce.then(|| preference(entry.gid, wanted.peer));
            (!is_hinted, rank, kind, entry.index)
        });
        Ok(best.map(|(candidate, _)| &candidate.entry))
    }

    /// As [`choose`](Self::choose), for a caller that needs a GID.
    pub(crate) fn require(&self, wanted: Wanted<'_>) -> Result<GidEntry> {
        self.choose(wanted)?.cloned().ok_or_else(|| self.context.no_gid(self.port))
    }

    /// The choice for a peer that is not known yet, with its reason.
    pub(super) fn explain(&self, wanted: Wanted<'_>) -> Result<Chosen<GidEntry>> {
        let entry = self.require(wanted)?;
        let kind = match (entry.gid.is_link_local(), entry.gid.is_ipv4()) {
            (true, _) => "link-local",
            (false, true) => "IPv4",
            (false, false) => "IPv6",
        };
        let within = wanted.selector.map_or(String::new(), |_| format!(" within {GID_SUBNET}"));
        let first = format!("it is the first {kind} address for {}{within}", entry.gid_type);
        let reason = match self.standing(&entry) {
            _ if !self.is_roce => "it is the port's first".into(),
            Standing::Usable if self.namespace.is_none() => first,
            Standing::Usable => format!("{first} that is up in this network namespace"),
            Standing::Down => format!("{first} in this network namespace, where none is up"),
            Standing::Foreign => format!("{first}, and this network namespace has none"),
        };
        Ok(Chosen { value: entry, reason })
    }

    /// Another namespace's address serves only a process that has none on the port. The kernel
    /// resolves a path in the namespace of its GID, so a container can borrow its host's.
    fn may_take(&self, candidate: &Candidate) -> bool {
        let is_foreign = |candidate: &Candidate| candidate.standing == Standing::Foreign;
        !is_foreign(candidate) || self.candidates.iter().all(is_foreign)
    }

    /// The candidates that the selector allows, each with the rank that it gives them.
    fn selected(&self, wanted: Wanted<'_>) -> Result<Vec<(&Candidate, usize)>> {
        let by_address = wanted.selector.is_some_and(GidSelector::is_address);
        let allowed = self.candidates.iter().filter(|found| by_address || self.may_take(found));
        let Some(selector) = wanted.selector else {
            return Ok(allowed.map(|candidate| (candidate, 0)).collect());
        };
        let rank = |entry: &GidEntry| selector.rank(entry.gid, || self.context.gid_netdev(entry));
        let field: Vec<_> =
            allowed.filter_map(|found| Some((found, rank(&found.entry)?))).collect();
        if field.is_empty() { Err(self.none_selected(selector, wanted)) } else { Ok(field) }
    }

    fn none_selected(&self, selector: &GidSelector, wanted: Wanted<'_>) -> Error {
        let describe = |Candidate { entry, .. }: &Candidate| match self.context.gid_netdev(entry) {
            Some(netdev) => format!("{} on {}", entry.gid.to_ip(), netdev.escape_debug()),
            None => entry.gid.to_ip().to_string(),
        };
        let mut own: Vec<_> =
            self.candidates.iter().filter(|found| self.may_take(found)).map(describe).collect();
        own.dedup();
        let (port, phrase, own) = (self.port, selector.phrase(), own.join(", "));
        let asker = if wanted.is_inherited { GID_SUBNET } else { "the program" };
        let cause =
            format!("port {port} has no GID {phrase}, which {asker} asks for, only [{own}]");
        self.context.error(ErrorKind::Unreachable, cause)
    }

    /// Narrows `field` by the first of these that any of it has: the peer's own address, the source
    /// of the route to the peer, the peer's subnet, or a route from its own interface.
    fn keep_those_that_reach(&self, field: &mut Vec<(&Candidate, usize)>, peer: Gid) {
        // Every interface has a route to a link-local peer, so routes tell nothing about it.
        if field.len() < 2 || peer.is_link_local() && !peer.is_ipv4() {
            return;
        }
        let Some(namespace) = &self.namespace else { return };
        let is_source = namespace.is_source_for(peer);
        let _ = keep_greatest(field, |found| (found.entry.gid == peer).then_some(()))
            || keep_greatest(field, |found| is_source(&found.entry).then_some(()))
            || keep_greatest(field, |found| found.neighbours(peer))
            || keep_greatest(field, |found| namespace.route_from(found, peer));
    }
}

/// How unlike the peer's the entry is, and then whether it is not RoCE v2.
fn mismatch(entry: &GidEntry, peer: Option<Gid>) -> impl Ord + use<> {
    let differs = |quality: fn(Gid) -> bool| peer.map(|peer| quality(peer) != quality(entry.gid));
    (differs(Gid::is_ipv4), differs(Gid::is_link_local), entry.gid_type != GidType::ROCE_V2)
}

/// Routable before link-local, IPv4 before IPv6, and then the address that starts most like the peer's.
fn preference(gid: Gid, peer: Option<Gid>) -> impl Ord {
    let shared = peer.filter(|peer| !peer.is_link_local()).map(|peer| peer.bits_shared_with(gid));
    (gid.is_link_local(), !gid.is_ipv4(), Reverse(shared))
}

fn keep_least<T, K: Ord>(field: &mut Vec<T>, key: impl Fn(&T) -> K) {
    let least = field.iter().map(&key).min();
    field.retain(|item| Some(key(item)) == least);
}

/// Keeps the candidates with the greatest score, and says whether any had one.
fn keep_greatest<K: Ord + Copy>(
    field: &mut Vec<(&Candidate, usize)>,
    score: impl Fn(&Candidate) -> Option<K>,
) -> bool {
    let scores: Vec<_> = field.iter().map(|(candidate, _)| score(candidate)).collect();
    let greatest = scores.iter().copied().max().flatten();
    let mut scores = scores.into_iter();
    field.retain(|_| scores.next() == Some(greatest));
    greatest.is_some()
}
