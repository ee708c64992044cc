//! What the compiler refuses. Each example differs from good code in the one line that is marked.
//!
//! A posted buffer cannot be written, posted again or freed, nor reached by an earlier borrow:
//!
//! ```compile_fail,E0382
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, buf: Buf) {
//!     let _ = worker.recv(qp, buf, 0);
//!     drop(buf); // here
//! }
//! ```
//! ```compile_fail,E0505
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, mut buf: Buf) {
//!     let bytes = &mut buf[..];
//!     let _ = worker.post(qp, Op::send(buf), 0);
//!     bytes[0] = 1; // here
//! }
//! ```
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, buf: &Buf) {
//!     let _ = worker.post(qp, Op::send(buf), 0); // here: a buffer cannot be lent
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(buf: &verbs_core::Buf) -> verbs_core::Buf {
//!     Clone::clone(buf) // here
//! }
//! ```
//!
//! Memory that a peer can write gives no reference, and a buffer has no remote key:
//!
//! ```compile_fail,E0308
//! fn misuse(region: &verbs_core::Region) -> &[u8] {
//!     region // here
//! }
//! ```
//! ```compile_fail,E0608
//! fn misuse(slice: verbs_core::RegionSlice<'_>) -> u8 {
//!     slice[0] // here
//! }
//! ```
//! ```compile_fail,E0599
//! fn misuse(buf: &verbs_core::Buf) -> verbs_core::RemoteRegion {
//!     buf.remote() // here
//! }
//! ```
//!
//! Nothing writes a frozen buffer, and no peer gets a key for it:
//!
//! ```compile_fail,E0594
//! fn misuse(mut frozen: verbs_core::FrozenBuf) {
//!     frozen[0] = 1; // here
//! }
//! ```
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(head: Buf, frozen: verbs_core::FrozenBuf, far: RemoteRegion) {
//!     let _ = Op::read((head, frozen), far); // here
//! }
//! ```
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, frozen: verbs_core::FrozenBuf) {
//!     let _ = worker.recv(qp, frozen, 0); // here
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(frozen: &verbs_core::FrozenBuf) -> verbs_core::RemoteRegion {
//!     verbs_core::RegionSlice::from(frozen).remote() // here
//! }
//! ```
//!
//! Inline bytes cannot be gathered, and a lent vector cannot be reached:
//!
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(head: Buf, bytes: verbs_core::Inline<'_>) {
//!     let _ = Op::send((head, bytes)); // here
//! }
//! ```
//! ```compile_fail,E0382
//! # use verbs_core::prelude::*;
//! fn misuse(pd: &Pd, bytes: Vec<u8>) -> u8 {
//!     let _region = Region::from_vec(pd, bytes, Access::REMOTE_WRITE);
//!     bytes[0] // here
//! }
//! ```
//!
//! The CPU is never made to copy into or out of a region, as a receive or inline data would:
//!
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, region: &Region) {
//!     let _ = worker.recv(qp, region, 0); // here
//! }
//! ```
//! ```compile_fail,E0308
//! # use verbs_core::prelude::*;
//! fn misuse(region: &Region) {
//!     let _ = Op::send_inline(region); // here
//! }
//! ```
//!
//! A read cannot land in inline bytes, and no type of yours can vouch for memory or for a queue:
//!
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(bytes: verbs_core::Inline<'_>, far: RemoteRegion) {
//!     let _ = Op::read(bytes, far); // here
//! }
//! ```
//! ```compile_fail,E0277
//! struct Mine;
//! impl verbs_core::Source for Mine {} // here
//! ```
//! ```compile_fail,E0277
//! #[derive(Clone, Copy)]
//! struct Mine;
//! impl verbs_core::RecvQueue for Mine {} // here
//! ```
//!
//! A slice does not outlive its region, nor a request its address handle:
//!
//! ```compile_fail,E0505
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, qp: QpId, region: Region) {
//!     let op = Op::send(&region);
//!     drop(region); // here
//!     let _ = worker.post(qp, op, 0);
//! }
//! ```
//! ```compile_fail,E0505
//! fn misuse(ah: verbs_core::Ah) {
//!     let request = verbs_core::raw::SendWr::send(0, &[]).to(&ah, 1, 2);
//!     drop(ah); // here
//!     println!("{request:?}");
//! }
//! ```
//!
//! Ids of different kinds do not mix:
//!
//! ```compile_fail,E0308
//! # use verbs_core::prelude::*;
//! fn misuse(worker: &mut Worker, srq: SrqId) {
//!     let _ = worker.post(srq, Op::send_inline(b""), 0); // here
//! }
//! ```
//!
//! A thread domain goes into one parent domain, and a poll or a batch stays on its thread:
//!
//! ```compile_fail,E0382
//! # use verbs_core::prelude::*;
//! fn misuse(pd: &Pd, td: verbs_core::ThreadDomain) {
//!     let _first = ParentDomain::builder(pd).thread_domain(td);
//!     let _second = ParentDomain::builder(pd).thread_domain(td); // here
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(poll: verbs_core::raw::Poll<'_>) -> impl Send {
//!     poll // here
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(batch: verbs_core::raw::Batch<'_>) -> impl Send {
//!     batch // here
//! }
//! ```
//!
//! A worker's CQ is nobody else's:
//!
//! ```compile_fail,E0382
//! # use verbs_core::prelude::*;
//! fn misuse(pd: &Pd, cq: verbs_core::Cq) {
//!     let _worker = Worker::new(pd, cq);
//!     let _ = cq.poll(&mut []); // here
//! }
//! ```
//! ```compile_fail,E0277
//! # use verbs_core::prelude::*;
//! fn misuse(pd: &Pd, cq: &verbs_core::Cq) {
//!     let _worker = Worker::new(pd, cq); // here
//! }
//! ```
//!
//! Whatever holds a provider's lock, or posts an address, is `unsafe`:
//!
//! ```compile_fail,E0133
//! # use verbs_core::prelude::*;
//! fn misuse(cq: &verbs_core::Cq) {
//!     let _ = cq.start_poll(); // here
//! }
//! ```
//! ```compile_fail,E0133
//! fn misuse(qp: &verbs_core::Qp) {
//!     let _ = qp.batch(); // here
//! }
//! ```
//! ```compile_fail,E0133
//! fn misuse(qp: &verbs_core::Qp) {
//!     let _ = qp.post_send(&mut []); // here
//! }
//! ```
//!
//! A poll that has moved on cannot be read at its old place:
//!
//! ```compile_fail,E0382
//! fn misuse(poll: verbs_core::raw::Poll<'_>) -> u64 {
//!     let _ = poll.next();
//!     poll.wr_id() // here
//! }
//! ```
