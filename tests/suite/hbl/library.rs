//! Finding libhbl and recognising it.

use super::{rig, standin};
use crate::capability::Capability::HblStandin;
use crate::fixture::refused;
use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{Context, Device, ErrorKind, Library};
use std::path::Path;

const INTELS: &str = "/opt/habanalabs/rdma-core/src/build/lib/libhbl.so";

/// Sets or removes a variable, and returns what it was.
fn set_variable(name: &str, value: Option<&Path>) -> Option<std::ffi::OsString> {
    let old = std::env::var_os(name);
    // SAFETY: on the stand-in's rows a test's process has one thread.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
    old
}

fn load(path: impl AsRef<Path>) -> rdma_verbs::Result<&'static HblLibrary> {
    // SAFETY: the tests load only the row's libraries, and files of their own without initialisers.
    unsafe { HblLibrary::load(path) }
}

test!(any_symbol_of_intels_library_can_be_looked_up, HblStandin);
fn any_symbol_of_intels_library_can_be_looked_up(_: &Env) -> Result {
    let library = HblLibrary::system()?;
    library.symbol("hlibv_alloc_pd", None)?;
    refused(library.symbol("hbldv_nothing", None), ErrorKind::Unsupported, &["hbldv_nothing"]);
    let verbs = library.devices()?[0].library();
    refused(verbs.symbol("ibv_alloc_pd", None), ErrorKind::Unsupported, &["HblLibrary::symbol"]);
    Ok(())
}

test!(the_release_is_told_by_its_symbols, HblModel);
fn the_release_is_told_by_its_symbols(env: &Env) -> Result {
    let expected = match env.has(HblStandin).then(standin::release) {
        None => Abi::Public,
        Some(..119) => Abi::Shipped1_16,
        Some(119) => Abi::Shipped1_19,
        Some(_) => Abi::Shipped1_20,
    };
    assert_eq!(HblLibrary::system()?.abi(), expected);
    Ok(())
}

test!(libhbl_loads_once_there_are_descriptors, HblStandin, !Memcheck);
fn libhbl_loads_once_there_are_descriptors(_: &Env) {
    crate::errors::descriptors::starve(HblLibrary::system);
}

test!(only_the_public_library_shares_the_systems_verbs, Hbl);
fn only_the_public_library_shares_the_systems_verbs(env: &Env) -> Result {
    let (device, public) = (rig::device(env)?, HblLibrary::system()?.abi() == Abi::Public);
    let shared = Library::system().is_ok_and(|system| std::ptr::eq(system, device.library()));
    assert_eq!(shared, public);
    Ok(())
}

test!(one_file_is_one_library, Hbl);
fn one_file_is_one_library(_: &Env) -> Result {
    let system = HblLibrary::system()?;
    assert!(std::ptr::eq(system, load(system.path().unwrap())?));
    Ok(())
}

test!(a_callers_path_comes_before_the_variable, HblStandin);
fn a_callers_path_comes_before_the_variable(env: &Env) -> Result {
    let missing = env.scratch().join("missing.so");
    let path = set_variable("VERBS_HBL_LIB", Some(&missing)).unwrap();
    let devices = load(&path)?.devices()?;
    let ctx = HblContext::open_with(&devices[0], &rig::options(env)?)?;
    assert_eq!(ctx.library().path(), Some(&*Path::new(&path).canonicalize()?));

    // A wrong variable is an error, and starts no search.
    let words = ["missing.so", "correct or unset VERBS_HBL_LIB"];
    let error = refused(HblContext::open("hbl_0"), ErrorKind::NoLibrary, &words);
    assert!(!error.to_string().contains("habanalabs"), "{error}");
    Ok(())
}

test!(intels_variable_names_a_directory, HblStandin);
fn intels_variable_names_a_directory(env: &Env) -> Result {
    let path = set_variable("VERBS_HBL_LIB", None).unwrap();
    std::os::unix::fs::symlink(&path, env.scratch().join("libhbl.so"))?;
    set_variable("RDMA_CORE_LIB", Some(&env.scratch()));
    assert_eq!(HblLibrary::system()?.path(), Some(&*Path::new(&path).canonicalize()?));
    Ok(())
}

test!(without_a_library_the_error_says_where_it_looked, HblStandin);
fn without_a_library_the_error_says_where_it_looked(env: &Env) {
    set_variable("VERBS_HBL_LIB", None);
    set_variable("RDMA_CORE_LIB", Some(&env.scratch()));
    if Path::new(INTELS).exists() {
        // This machine has Intel's software, so the search must end there.
        assert_ne!(HblLibrary::system().unwrap().abi(), Abi::Public);
    } else {
        let first = env.scratch().join("libhbl.so").display().to_string();
        let words = [&*first, ", libhbl.so (", INTELS, "libhbl.so.1 (", "VERBS_HBL_LIB"];
        refused(HblContext::open_first(), ErrorKind::NoLibrary, &words);
    }
}

test!(a_file_that_is_not_libhbl_is_refused, HblModel);
fn a_file_that_is_not_libhbl_is_refused(env: &Env) -> Result {
    let text = env.scratch().join("text.so");
    std::fs::write(&text, "no library")?;
    refused(load(&text), ErrorKind::NoLibrary, &["text.so"]);
    refused(load(""), ErrorKind::NoLibrary, &["empty"]);
    let libibverbs = Library::system()?.path().unwrap();
    refused(load(libibverbs), ErrorKind::NoLibrary, &["no hbldv_open_device"]);
    Ok(())
}

test!(an_unknown_abi_is_refused, HblStandin);
fn an_unknown_abi_is_refused(env: &Env) -> Result {
    let cases = [
        ("hbldv_is_supported", "hbldv_open_device@HBL_1.0"),
        ("hlibv_get_device_list", "neither the public ABI nor"),
        ("hlibv_get_device_list hbldv_reserve_coll_qps", "lacks hbldv_is_supported"),
    ];
    for (index, (symbols, why)) in cases.into_iter().enumerate() {
        let (source, library) =
            (env.scratch().join("a.c"), env.scratch().join(format!("{index}.so")));
        let define = |name| format!("void {name}(void) {{ abort(); }}\n");
        let functions: String =
            symbols.split(' ').chain(["hbldv_open_device"]).map(define).collect();
        std::fs::write(&source, format!("#include <stdlib.h>\n{functions}"))?;
        env.command("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).succeed();
        refused(load(&library), ErrorKind::NoLibrary, &[why]);
    }
    Ok(())
}

test!(another_vendors_device_is_refused, HblModel);
fn another_vendors_device_is_refused(env: &Env) -> Result {
    let nic = verbs_sim::Device::new(verbs_sim::Model::Mlx5)?;
    let other = Device::find(nic.name())?;
    assert!(HblContext::is_supported(&rig::device(env)?) && !HblContext::is_supported(&other));
    let opened = HblContext::open_with(&other, &rig::options(env)?);
    refused(opened, ErrorKind::Unsupported, &[nic.name(), "HblLibrary::devices"]);
    refused(HblContext::open(nic.name()), ErrorKind::NoDevice, &["found hbl_0"]);
    Ok(())
}

test!(the_core_lists_a_device_once_libhbl_is_loaded, Hbl, Sim);
fn the_core_lists_a_device_once_libhbl_is_loaded(env: &Env) -> Result {
    let name = env.sim().name();
    refused(Context::open(name), ErrorKind::NoProvider, &[name, "`hbl` feature", "VERBS_HBL_LIB"]);
    HblLibrary::system()?;
    assert_eq!(Context::open(name)?.name(), name);
    Ok(())
}
