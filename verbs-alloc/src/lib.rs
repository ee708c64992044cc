//! Allocators for a [`ParentDomain`](verbs_core::ParentDomain)'s rings and doorbell records. Depend
//! on `rdma-verbs` with the `alloc` feature, which re-exports this crate as `rdma_verbs::alloc`.
//!
//! | Allocator | Gives |
//! |---|---|
//! | [`Pages`] | a mapping for each request, on a NUMA node if you like |
//! | [`HugePages`] | many rings in each huge page, on a NUMA node if you like |
//! | [`Arena`] | parts of memory that you provide, or share by descriptor |
//! | [`UseDefault`] | the provider's own memory |
//! | [`from_fn`] | what a closure answers, such as [`posix_memalign`]'s memory |
//! | [`Router`] | another allocator's answer, chosen by resource type |
//! | [`Counting`] | another allocator's answer, counted and capped |
//!
//! The first three also have a `block` method, for a [`Region`](verbs_core::Region) or a
//! [`BufPool`](verbs_core::BufPool).
//!
//! ```
//! # use verbs_doctest::*;
//! # plug("mlx5");
//! use rdma_verbs::alloc::HugePages;
//!
//! let ctx = Context::open_first()?;
//! let huge = HugePages::builder().near(ctx.device()).build()?;
//! let pd = ParentDomain::builder(&ctx.alloc_pd()?).allocator(huge.clone()).build()?;
//! let worker = Worker::new(&pd, ctx.create_cq(CqOptions::new(512).parent_domain(&pd))?)?;
//! let pool = BufPool::from_block(&pd, huge.block(8 << 20)?, 4096)?;
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod arena;
mod compose;
mod counting;
mod free_list;
mod heap;
mod huge;
mod layout;
mod mapping;
mod packer;
mod pages;

pub use arena::Arena;
pub use compose::{Router, UseDefault, from_fn};
pub use counting::{Counting, Counts};
pub use heap::{HeapMemory, malloc, posix_memalign};
pub use huge::{Backing, HugePages, HugePagesBuilder, HugeUsage};
pub use pages::Pages;
