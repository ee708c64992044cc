//! The manual: one topic a page. Start with [the guide](guide).
//!
//! | For | Read |
//! |---|---|
//! | a first program | [`features`], [`guide`], [`memory`], [`examples`] |
//! | reaching peers | [`addresses`], [`cm`], [`topology`], [`paths`] |
//! | async code | [`tokio`] |
//! | speed | [`pages`], [`allocators`], [`counters`], [`speed`] |
//! | one vendor's NICs | [`mlx5`], [`indirect_keys`], [`devx`], [`efa`], [`hbl`], [`vendors`] |
//! | operating it | [`cluster`], [`cli`], [`troubleshooting`] |
//! | testing without hardware | [`simulator`], [`simulator_programs`], [`simulator_cm`] |
//! | looking things up | [`names`], [`unwrapped`], [`formats`], [`safety`] |
//!
//! # In the repository
//!
//! These pages are the files of `docs/` in the repository. A link that has led you here names a file
//! that only the repository has: a source file, a test, an example that is a crate of its own, or a
//! page for contributors, such as `docs/architecture.md` or `docs/testing.md`.

/// Makes a module of each page. Of two definitions of a link the first counts, so those of `manual/links.md`
/// replace the page's own, which are for a git host. `cargo xtask manual` writes both.
///
/// A page shows whatever the features are, so that links to it work. Only its examples need them.
macro_rules! pages {
    ($($name:ident = $path:literal $(if $($feature:literal),+)?;)*) => {$(
        #[cfg(any(not(doctest), all($($(feature = $feature),+)?)))]
        #[cfg_attr(not(doctest), doc = include_str!("manual/links.md"))]
        #[doc = include_str!(concat!("../", $path))]
        pub mod $name {}
    )*};
}

pages! {
    addresses = "docs/addresses.md";
    allocators = "docs/allocators.md" if "alloc", "mlx5";
    cli = "docs/cli.md";
    cluster = "docs/cluster.md";
    cm = "docs/cm.md" if "cm";
    counters = "docs/counters.md" if "efa";
    devx = "docs/devx.md" if "mlx5";
    efa = "docs/efa.md" if "efa";
    features = "docs/features.md";
    formats = "docs/formats.md";
    guide = "docs/guide.md";
    hbl = "docs/hbl.md" if "hbl";
    indirect_keys = "docs/indirect-keys.md" if "mlx5";
    memory = "docs/memory.md";
    mlx5 = "docs/mlx5.md" if "mlx5";
    names = "docs/names.md";
    pages = "docs/pages.md";
    paths = "docs/paths.md" if "mlx5";
    safety = "docs/safety.md";
    simulator = "docs/simulator.md";
    simulator_cm = "docs/simulator-cm.md" if "cm";
    simulator_programs = "docs/simulator-programs.md";
    speed = "docs/speed.md" if "mlx5";
    tokio = "docs/tokio.md" if "tokio";
    topology = "docs/topology.md";
    troubleshooting = "docs/troubleshooting.md";
    unwrapped = "docs/unwrapped.md" if "mlx5";
    vendors = "docs/vendors.md";
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

/// The programs of `examples/`. [The guide](crate::manual::guide#examples) says what each shows, and how to run it.
#[cfg(not(doctest))]
pub mod examples {
    macro_rules! programs {
        ($($name:ident)*) => {$(
            #[doc = concat!("`examples/", stringify!($name), ".rs`\n\n```")]
            #[doc = include_str!(concat!("../examples/", stringify!($name), ".rs"))]
            #[doc = "```"]
            pub mod $name {}
        )*};
    }

    programs! {
        async_echo bulk_write cm_echo gaudi hello huge_rings kv_read kv_transfer mlx5_dc reconnect
    }
}
