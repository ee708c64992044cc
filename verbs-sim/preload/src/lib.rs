//! Gives any program the simulated devices that `VERBS_SIM` names:
//!
//! ```sh
//! LD_PRELOAD=libverbs_sim_preload.so VERBS_SIM=mlx5 ibv_devinfo
//! ```

mod paths;

extern "C" fn on_load() {
    if let Err(error) = verbs_sim::start_on_first_use() {
        eprintln!("verbs-sim: {error}");
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;
