//! Each `bindings.rs` asserts its own sizes and offsets to rustc. This puts the same numbers, and
//! the constants, to the C compiler.

use crate::{Headers, in_workspace};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeSet, HashMap};
use std::fs;

/// Structs that have grown. Each is passed with its size or a mask, or is the library's own and is
/// read field by field, so only its offsets must agree.
const GROWING: &[&str] = &[
    "ibv_port_attr",
    "ibv_qp_ex",
    "verbs_context",
    "mlx5dv_context",
    "mlx5dv_context_attr",
    "mlx5dv_obj",
    "efadv_cq",
    "efadv_cq_init_attr",
    "efadv_qp_init_attr",
];

/// It grows at its front, so its offsets count from its end.
const BACKWARDS: &str = "verbs_context";

struct Bindings {
    text: String,
    /// `struct` or `union`.
    keywords: HashMap<String, String>,
    /// The type and the field that an unnamed type belongs to.
    homes: HashMap<String, (String, String)>,
}

impl Bindings {
    fn parse(text: String) -> Self {
        let (mut keywords, mut homes, mut current) = (HashMap::new(), HashMap::new(), "");
        for line in text.lines() {
            match line.split([' ', ':', ',']).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..]
            {
                ["pub", keyword @ ("struct" | "union"), name, "{"] => {
                    keywords.insert(name.into(), keyword.into());
                    current = name;
                }
                ["pub", field, kind] if kind.contains("__bindgen_ty_") => {
                    homes.insert(kind.into(), (current.into(), field.into()));
                }
                _ => {}
            }
        }
        Self { text, keywords, homes }
    }

    /// The subject and the number of each of bindgen's assertions that starts with `label`.
    fn assertions<'a>(&'a self, label: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
        self.text.split(label).skip(1).map(|rest| {
            let subject = rest.split('"').next().unwrap();
            let number = rest.split("usize]").next().unwrap().rsplit([' ', '\n']).next().unwrap();
            (subject, number.parse().unwrap())
        })
    }

    /// What the bindings say, as C expressions.
    fn claims(&self, complete: bool) -> BTreeSet<String> {
        let sizes: HashMap<_, _> = self.assertions("[\"Size of ").collect();
        let offsets: HashMap<_, _> = self.assertions("[\"Offset of field: ").collect();
        let c_type = |name: &str| format!("{} {name}", self.keywords[name]);

        let fixed =
            |name: &str| !name.contains("__bindgen") && (complete || !GROWING.contains(&name));
        let size_claims = sizes.iter().filter(|(name, _)| fixed(name));
        let size_claims =
            size_claims.map(|(name, size)| format!("sizeof({}) == {size}", c_type(name)));

        let offset_claims = offsets.iter().filter_map(|(subject, &offset)| {
            // Padding shrinks as new fields take its place.
            let (mut name, field) =
                subject.split_once("::").filter(|(_, field)| complete || *field != "reserved")?;
            // bindgen appends an underscore to a word that Rust reserves.
            let (mut path, mut offset) = (field.trim_end_matches('_').to_owned(), offset);
            while let Some((outer, field)) = self.homes.get(name) {
                // bindgen gives no offset for an anonymous member. Its neighbours pin it.
                offset += offsets.get(format!("{outer}::{field}").as_str())?;
                (name, path) = (outer, format!("{field}.{path}"));
            }
            let whole = c_type(name);
            Some(match name {
                BACKWARDS => format!(
                    "sizeof({whole}) - offsetof({whole}, {path}) == {}",
                    sizes[name] - offset
                ),
                _ => format!("offsetof({whole}, {path}) == {offset}"),
            })
        });

        let constant_claims = self.text.split("pub const ").skip(1).filter_map(|rest| {
            let (name, value) = (rest.split(':').next()?, rest.split([';', '=']).nth(1)?);
            let value: i128 = value.trim().parse().ok()?;
            // The end of an enumeration moves as that grows.
            let settled = complete || !name.ends_with("_RESERVED");
            settled.then(|| format!("({name}) == {value}{}", if value < 0 { "ll" } else { "ull" }))
        });
        size_claims.chain(offset_claims).chain(constant_claims).collect()
    }
}

/// Whether the C compiler finds each claim true, or `None` where it lacks an item that is named.
fn judge(headers: &Headers, header: &str, claims: &[String]) -> Result<Vec<Option<bool>>> {
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n#line 1 \"claim\"\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"FALSE\");\n")));
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&file, source)?;
    let mut compiler = headers.compiler()?;
    if headers.tool()?.is_like_clang() {
        compiler.arg("-ferror-limit=0");
    }
    let output = compiler.args(["-fsyntax-only", "-w"]).arg(file.path()).output()?;

    let mut verdicts = vec![Some(true); claims.len()];
    for line in
        String::from_utf8_lossy(&output.stderr).lines().filter(|line| line.contains("error: "))
    {
        let number = line
            .strip_prefix("claim:")
            .and_then(|rest| rest.split(':').next()?.parse::<usize>().ok());
        let verdict = &mut verdicts[number.with_context(|| line.to_owned())? - 1];
        *verdict = verdict.and(line.contains("FALSE").then_some(false));
    }
    Ok(verdicts)
}

pub fn check(headers: &Headers, directory: &str, header: &str) -> Result<()> {
    let text = fs::read_to_string(in_workspace(directory).join("bindings.rs"))?;
    let claims = Vec::from_iter(Bindings::parse(text).claims(headers.complete));
    let controls = ["sizeof(char) == 1", "sizeof(char) == 2", "sizeof(struct absent) == 1"];
    ensure!(
        judge(headers, header, &controls.map(String::from))? == [Some(true), Some(false), None]
    );

    let verdicts = judge(headers, header, &claims)?;
    let with =
        |wanted| claims.iter().zip(&verdicts).filter(move |(_, verdict)| **verdict == wanted);
    let absent = with(None).filter(|_| headers.complete);
    let wrong: Vec<_> = with(Some(false)).chain(absent).map(|(claim, _)| claim).collect();
    ensure!(wrong.is_empty(), "C denies {wrong:#?}");
    let (agreed, total) = (with(Some(true)).count(), claims.len());
    ensure!(agreed > 10, "the headers know only {agreed} of {total} items");
    println!("{header}: {agreed} claims hold, and {} name items that it lacks", total - agreed);
    Ok(())
}
