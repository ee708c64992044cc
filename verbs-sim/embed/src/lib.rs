#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

use std::path::PathBuf;

use proc_macro::TokenStream;

/// The file that cargo has told the compiler to use for `verbs_sim_preload`. Stable cargo has no
/// other way to say where a dependency was built.
fn dependency() -> Option<PathBuf> {
    let lines = |argument: String| match argument.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(file)) => file.lines().map(str::to_owned).collect(),
        _ => vec![argument],
    };
    let arguments = std::env::args_os().filter_map(|argument| argument.into_string().ok());
    arguments.flat_map(lines).find_map(|argument| {
        let value = argument.strip_prefix("--extern=").unwrap_or(&argument);
        value.strip_prefix("verbs_sim_preload=").map(PathBuf::from)
    })
}

/// The bytes of `libverbs_sim_preload.so`, as a `&[u8]`. It is empty where no code is generated, as
/// in `cargo check` and in an editor.
#[proc_macro]
pub fn preload_library(_: TokenStream) -> TokenStream {
    // One run of the compiler makes both the rlib and the shared library.
    let rlib = dependency().filter(|file| file.extension().is_some_and(|kind| kind == "rlib"));
    let code = match rlib {
        Some(rlib) => format!("::core::include_bytes!({:?})", rlib.with_extension("so")),
        None => "&[]".into(),
    };
    code.parse().expect("a path's debug form is a string literal")
}
