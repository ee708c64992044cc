//! Passes over bindgen's output.

use std::collections::{BTreeMap, BTreeSet};
use syn::visit::Visit;
use syn::visit_mut::VisitMut;
use syn::{File, FnArg, ForeignItem, Ident, Item, Type, parse_quote};

/// Replaces each function by an alias `PFN_name` for its type, so that nothing links.
pub fn functions_to_aliases(file: &mut File) {
    for item in std::mem::take(&mut file.items) {
        let Item::ForeignMod(block) = item else {
            file.items.push(item);
            continue;
        };
        for foreign in block.items {
            let ForeignItem::Fn(function) = foreign else { continue };
            let syn::Signature { ident, inputs, output, .. } = function.sig;
            let name = Ident::new(&format!("PFN_{ident}"), ident.span());
            let inputs = inputs.iter().filter(|input| matches!(input, FnArg::Typed(_)));
            file.items
                .push(parse_quote!(pub type #name = unsafe extern "C" fn(#(#inputs),*) #output;));
        }
    }
}

/// Replaces the types of anonymous enums, whose numbers depend on the system's headers.
pub fn inline_anonymous_enums(file: &mut File) {
    struct Replace(BTreeMap<String, Type>);
    impl VisitMut for Replace {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match type_name(ty).and_then(|name| self.0.get(&name)) {
                Some(integer) => *ty = integer.clone(),
                None => syn::visit_mut::visit_type_mut(self, ty),
            }
        }
    }
    let mut replace = Replace(BTreeMap::new());
    file.items.retain(|item| match item {
        Item::Type(alias) if alias.ident.to_string().starts_with("_bindgen_ty_") => {
            replace.0.insert(alias.ident.to_string(), (*alias.ty).clone());
            false
        }
        _ => true,
    });
    replace.visit_file_mut(file);
}

/// Keeps each layout assertion to the targets where it holds. The numbers are those of x86-64.
/// Every 64-bit target shares them, except where a struct embeds a pthread type.
pub fn gate_layout_assertions(file: &mut File) {
    // C defines a type before it is embedded, but bindgen may reorder, so repeat until stable.
    let mut unportable = BTreeSet::new();
    loop {
        let known = unportable.len();
        for item in &file.items {
            let fields: Vec<_> = match item {
                Item::Struct(item) => item.fields.iter().collect(),
                Item::Union(item) => item.fields.named.iter().collect(),
                _ => continue,
            };
            let mut embedded = fields.iter().filter_map(|field| type_name(&field.ty));
            if embedded.any(|name| is_pthread(&name) || unportable.contains(&name)) {
                unportable.extend(subject(item));
            }
        }
        if unportable.len() == known {
            break;
        }
    }
    for item in &mut file.items {
        let varies = subject(item).is_some_and(|name| unportable.contains(&name));
        if let Item::Const(assertion) = item
            && assertion.ident == "_"
        {
            assertion.attrs = vec![if varies {
                parse_quote!(#[cfg(all(target_arch = "x86_64", target_pointer_width = "64"))])
            } else {
                parse_quote!(#[cfg(target_pointer_width = "64")])
            }];
        }
    }
}

/// Removes the items that `theirs` accepts, and imports from `path` those still mentioned.
pub fn import(file: &mut File, path: &syn::Path, theirs: impl Fn(&str) -> bool) {
    // Helpers such as `__BindgenBitfieldUnit` have private constructors, so each file has its own.
    let theirs = |name: &str| theirs(name) && !name.starts_with("__Bindgen");
    file.items.retain(|item| !subject(item).is_some_and(|name| theirs(&name)));
    let mentioned: BTreeSet<Ident> = file.items.iter().flat_map(mentioned_types).collect();
    let names: Vec<_> = mentioned.iter().filter(|name| theirs(&name.to_string())).collect();
    if !names.is_empty() {
        file.items.insert(0, parse_quote!(use #path::{#(#names),*};));
    }
}

/// Whether `name` is a pthread type, or one of glibc's parts of one.
pub fn is_pthread(name: &str) -> bool {
    let name = name.trim_start_matches('_');
    name.starts_with("pthread_") || name.starts_with("atomic_wide_counter")
}

/// The names that `file` defines.
pub fn defined_names(file: &File) -> BTreeSet<String> {
    file.items.iter().filter_map(subject).collect()
}

/// The name that `item` defines, implements, or asserts the layout of.
fn subject(item: &Item) -> Option<String> {
    match item {
        Item::Const(item) if item.ident != "_" => Some(item.ident.to_string()),
        Item::Const(_) => mentioned_types(item).first().map(Ident::to_string),
        Item::Impl(item) => type_name(&item.self_ty),
        Item::Struct(item) => Some(item.ident.to_string()),
        Item::Type(item) => Some(item.ident.to_string()),
        Item::Union(item) => Some(item.ident.to_string()),
        _ => None,
    }
}

fn type_name(ty: &Type) -> Option<String> {
    let Type::Path(ty) = ty else { return None };
    ty.path.segments.last().map(|segment| segment.ident.to_string())
}

fn mentioned_types(item: &Item) -> Vec<Ident> {
    struct Collect(Vec<Ident>);
    impl Visit<'_> for Collect {
        fn visit_type_path(&mut self, ty: &syn::TypePath) {
            self.0.extend(ty.path.get_ident().cloned());
            syn::visit::visit_type_path(self, ty);
        }
    }
    let mut collect = Collect(Vec::new());
    collect.visit_item(item);
    collect.0
}
