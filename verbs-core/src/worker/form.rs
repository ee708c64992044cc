//! The form of a send: what a back end must know at compile time to write it without a branch.

use super::opcode::Opcode;

/// How a request names its local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// One SGE that is not empty.
    One,
    /// Bytes in the staging area.
    Inline,
    /// SGEs in the staging area: two, such as a header and a payload, or any other number.
    Pair,
    List,
    /// One SGE of no bytes.
    Empty,
}

impl Layout {
    const ALL: [Self; 5] = [Self::One, Self::Inline, Self::Pair, Self::List, Self::Empty];
}

/// A request's kind, which is its opcode and layout, and two marks. Requests of equal forms that
/// follow each other are written by one loop.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(2))]
pub(super) struct Form {
    /// The kind of the code that writes it.
    kind: u8,
    /// The layout, and the marks.
    rest: u8,
}

impl PartialEq for Form {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        u16::from_ne_bytes([self.kind, self.rest]) == u16::from_ne_bytes([other.kind, other.rest])
    }
}

impl Form {
    /// How many kinds there are.
    pub(super) const KINDS: usize = 36;
    /// The kind whose code finds everything out at run time, and so can write any request.
    pub(super) const ANY: usize = Self::KINDS - 1;
    const SIGNALLED: u8 = 1 << 6;
    const LAST: u8 = 1 << 7;

    #[inline]
    pub(super) const fn new(opcode: Opcode, layout: Layout, fenced: bool, signalled: bool) -> Self {
        let own = opcode as u8 * Layout::ALL.len() as u8 + layout as u8;
        let kind = if fenced { Self::ANY as u8 } else { own };
        Self { kind, rest: layout as u8 | if signalled { Self::SIGNALLED } else { 0 } }
    }

    /// It is below [`Self::KINDS`].
    #[inline]
    pub(super) fn kind(self) -> usize {
        self.kind.into()
    }

    #[inline]
    pub(super) fn layout(self) -> Layout {
        Layout::ALL[usize::from(self.rest & !(Self::SIGNALLED | Self::LAST))]
    }

    /// What a kind stands for, if it is common enough to have code of its own.
    pub(super) const fn specialised(kind: usize) -> Option<(Opcode, Layout)> {
        let (opcode, layout) = (kind / Layout::ALL.len(), Layout::ALL[kind % Layout::ALL.len()]);
        if opcode >= Opcode::ALL.len() {
            return None;
        }
        match (Opcode::ALL[opcode], layout) {
            (_, Layout::Empty) | (Opcode::Read, Layout::Inline) => None,
            both @ (_, Layout::One) => Some(both),
            (Opcode::CompareSwap | Opcode::FetchAdd, _) => None,
            both => Some(both),
        }
    }

    /// The kind whose code writes requests of `kind`.
    pub(super) const fn code_for(kind: usize) -> usize {
        if Self::specialised(kind).is_some() { kind } else { Self::ANY }
    }

    #[inline]
    pub(super) fn is_signalled(self) -> bool {
        self.rest & Self::SIGNALLED != 0
    }

    #[inline]
    pub(super) fn signal(&mut self) {
        self.rest |= Self::SIGNALLED;
    }

    /// Whether it ends a doorbell of several requests.
    #[inline]
    pub(super) fn is_last(self) -> bool {
        self.rest & Self::LAST != 0
    }

    #[inline]
    pub(super) fn make_last(&mut self) {
        self.rest |= Self::LAST;
    }
}

const _: () = assert!(Opcode::ALL.len() * Layout::ALL.len() <= Form::ANY);

#[cfg(test)]
mod tests {
    use super::{Form, Layout, Opcode};

    #[test]
    fn a_kind_with_code_of_its_own_stands_for_the_request_that_has_it() {
        for (opcode, layout) in Opcode::ALL.into_iter().flat_map(|op| Layout::ALL.map(|l| (op, l)))
        {
            let meaning = Form::specialised(Form::new(opcode, layout, false, true).kind());
            assert!(meaning.is_none_or(|both| both == (opcode, layout)));
            assert!(meaning.is_some() || layout != Layout::One);
            assert_eq!(Form::specialised(Form::new(opcode, layout, true, false).kind()), None);
        }
    }
}
