//! Reads on an iWARP NIC, which no row of the matrix can connect.

use super::Requests;
use super::model::caps;
use crate::handle::ObjectId;
use crate::memory::{Access, Buf, Region};
use crate::qp::{QpCaps, SendOps, Transport};
use crate::quirks::{Family, Quirks};
use crate::worker::id::Id;
use crate::worker::limits::Limits;
use crate::worker::op::Op;
use crate::worker::pages::Pages;
use crate::worker::refusal::Why;
use crate::worker::source::Sink;

const KEYS: ObjectId = ObjectId(1);

fn connected(family: Family) -> (Requests<()>, Id) {
    let caps = QpCaps { transport: Transport::Rc, ..caps(8, 8) };
    let limits = Limits::of_qp(caps, &Quirks::new(family, None, true));
    let mut table = Requests::new(16, KEYS).unwrap();
    let id = table.add_queue(limits, (), Default::default()).unwrap();
    table.connect(id, SendOps::empty());
    (table, id)
}

fn region(access: Access) -> Region {
    Region::fake(KEYS, 0x1000, 64, access | Access::LOCAL_WRITE)
}

/// Posts as a worker does: on the fast path, and then on the other.
fn read(family: Family, sink: impl Sink) -> Result<(), Why> {
    let (mut table, id) = connected(family);
    let op = Op::read(sink, region(Access::REMOTE_READ).remote());
    let fast = table.stage::<true, _>(id, op, 0);
    fast.or_else(|(_, op)| table.stage::<false, _>(id, op, 0)).map_err(|(why, _)| why)
}

#[test]
fn a_nic_reads_only_into_memory_with_remote_write_and_siw_into_any() {
    let (open, local) = (region(Access::REMOTE_WRITE), region(Access::empty()));
    let buf = || Buf::fake(KEYS, vec![0; 8].leak());
    let mixed = [open.slice(..8).unwrap(), local.slice(..8).unwrap()];
    assert!(read(Family::Irdma, &open).is_ok());
    for refused in
        [read(Family::Irdma, &local), read(Family::Irdma, buf()), read(Family::Irdma, mixed)]
    {
        assert!(matches!(refused, Err(Why::SinkLacksRemoteWrite)), "{refused:?}");
    }
    assert!(read(Family::Siw, &local).and(read(Family::Siw, buf())).is_ok());
}

#[test]
fn so_do_pages() {
    let far = region(Access::REMOTE_READ).remote();
    let read = |sink: &Region| {
        let (mut table, id) = connected(Family::Irdma);
        table.accept_pages(id, &mut Pages::read(sink, far, 8, 0..2, 0..2), 0).map(drop)
    };
    assert!(read(&region(Access::REMOTE_WRITE)).is_ok());
    assert!(matches!(read(&region(Access::empty())), Err(Why::SinkLacksRemoteWrite)));
}
