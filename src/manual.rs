//! Compiles the Rust code in the README and the manual, as doc tests.

macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident = $path:literal;)*) => {$(
        $(#[$condition])*
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme = "README.md";
    guide = "docs/guide.md";
    addresses = "docs/addresses.md";
    memory = "docs/memory.md";
    topology = "docs/topology.md";
    pages = "docs/pages.md";
    troubleshooting = "docs/troubleshooting.md";
    #[cfg(all(feature = "alloc", feature = "mlx5"))]
    allocators = "docs/allocators.md";
    #[cfg(feature = "mlx5")]
    mlx5 = "docs/mlx5.md";
    #[cfg(feature = "mlx5")]
    indirect_keys = "docs/indirect-keys.md";
    #[cfg(feature = "mlx5")]
    devx = "docs/devx.md";
    #[cfg(feature = "mlx5")]
    paths = "docs/paths.md";
    #[cfg(feature = "efa")]
    counters = "docs/counters.md";
    #[cfg(feature = "efa")]
    efa = "docs/efa.md";
    #[cfg(feature = "cm")]
    cm = "docs/cm.md";
    #[cfg(feature = "mlx5")]
    unwrapped = "docs/unwrapped.md";
    #[cfg(feature = "hbl")]
    hbl = "docs/hbl.md";
    #[cfg(feature = "mlx5")]
    speed = "docs/speed.md";
    #[cfg(feature = "tokio")]
    tokio = "docs/tokio.md";
}
