//! What only the emulated rows show.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::Block;

test!(the_row_is_aarch64_with_pages_of_64_kib, Emulated);
fn the_row_is_aarch64_with_pages_of_64_kib(_: &Env) -> Result {
    assert_eq!((std::env::consts::ARCH, page_size()), ("aarch64", 64 << 10));
    assert_eq!(Block::pages(1)?.as_ptr().addr() % (64 << 10), 0);
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(the_direct_path_of_mlx5_is_refused, Emulated, Mlx5);
#[cfg(feature = "mlx5")]
fn the_direct_path_of_mlx5_is_refused(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
    let cq = Mlx5Cq::new(&env.open()?, Mlx5CqOptions::new(8).direct());
    refused(cq, rdma_verbs::ErrorKind::Unsupported, &["direct path", "x86-64 only"]);
    Ok(())
}

#[cfg(feature = "efa")]
test!(the_direct_path_of_efa_is_refused, Emulated, Efa);
#[cfg(feature = "efa")]
fn the_direct_path_of_efa_is_refused(env: &Env) -> Result {
    use rdma_verbs::efa::{EfaCq, EfaCqOptions};
    let cq = EfaCq::new(&env.open()?, EfaCqOptions::new(8).direct());
    refused(cq, rdma_verbs::ErrorKind::Unsupported, &["direct path", "x86-64 only"]);
    Ok(())
}
