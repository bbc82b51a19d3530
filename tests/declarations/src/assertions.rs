//! Turns Rust declarations into C++ that compiles only if the headers agree with them.

use std::collections::HashSet;

use syn::ext::IdentExt;
use syn::{Attribute, Expr, FnArg, Ident, ItemStruct, Lit, LitInt, LitStr, Member, ReturnType, Type, UnOp};

use crate::Headers;
use crate::parse::{Declarations, Function};

pub struct Assertions<'a> {
    pub source: String,
    pub lacking: HashSet<String>,
    headers: &'a Headers,
    known: &'a HashSet<&'a str>,
    rust: &'a Declarations,
}

impl<'a> Assertions<'a> {
    pub fn write(headers: &'a Headers, known: &'a HashSet<&'a str>, rust: &'a Declarations) -> Self {
        let mut this = Self { source: String::new(), lacking: HashSet::new(), headers, known, rust };
        rust.constants.iter().for_each(|constant| this.constant(&constant.ident, &constant.expr));
        rust.structs.iter().for_each(|item| this.layout(item));
        rust.functions.iter().for_each(|function| this.function(function));
        this
    }

    fn constant(&mut self, name: &Ident, value: &Expr) {
        let name = name.to_string();
        match value {
            Expr::Struct(group) if applies_to(&name, self.headers.major) => {
                for field in &group.fields {
                    let Member::Named(name) = &field.member else { panic!("{name} has an unnamed field") };
                    self.constant(name, &field.expr);
                }
            }
            Expr::Struct(_) => {
                self.lacking.insert(name);
            }
            _ if self.excused(&name, false) => {}
            _ => self.assert(format!("static_cast<long long>({name}) == {}LL", number(value)), &name),
        }
    }

    /// `repr(C)` lays a struct out as C does, so the same fields in C++ stand for Rust's.
    fn layout(&mut self, item: &ItemStruct) {
        let name = item.ident.to_string();
        if self.excused(&name, false) {
            return;
        }
        let (ours, theirs) = (format!("rust_{name}"), self.c_name(&name).to_owned());
        let fields: Vec<_> = item.fields.iter().map(|f| (f.ident.as_ref().unwrap().unraw().to_string(), f)).collect();
        let members: String = (fields.iter())
            .map(|(name, field)| format!("Field<{}> {name}; ", self.c_type_in(&field.ty, "rust_")))
            .collect();
        self.source += &format!("struct {} {ours} {{ {members}}};\n", alignment(&item.attrs));

        let relation = if self.headers.truncated.contains(&name.as_str()) { "<=" } else { "==" };
        self.assert(format!("sizeof({ours}) {relation} sizeof({theirs})"), &format!("the size of {name}"));
        self.assert(format!("alignof({ours}) == alignof({theirs})"), &format!("the alignment of {name}"));
        for (member, field) in fields.iter().filter(|(member, _)| !member.starts_with('_')) {
            let what = format!("{name}.{member}");
            let renamed = self.headers.renamed.iter().find(|(rust, _)| *rust == what).map(|(_, c)| c.to_string());
            let path = renamed.or_else(|| alias(&field.attrs)).unwrap_or_else(|| member.clone());
            self.assert(format!("offsetof({ours}, {member}) == offsetof({theirs}, {path})"), &what);
            self.assert(format!("fits<{}, decltype({theirs}().{path})>()", self.c_type(&field.ty)), &what);
        }
    }

    fn function(&mut self, Function { signature, optional }: &Function) {
        let name = signature.ident.to_string();
        if self.excused(&name, *optional) {
            return;
        }
        let parameters = signature.inputs.iter().map(|parameter| match parameter {
            FnArg::Typed(parameter) => self.c_type(&parameter.ty),
            FnArg::Receiver(_) => panic!("{name} takes self"),
        });
        let parameters = parameters.collect::<Vec<_>>().join(", ");
        let ReturnType::Type(_, result) = &signature.output else { panic!("{name} returns nothing") };
        let ours = format!("{}({parameters})", self.c_type(result));
        // A header may turn the name into that of a newer version, but dlsym will not.
        self.source += &format!("#undef {name}\n");
        self.assert(format!("Calls<{ours}, decltype({name})>::correctly"), &name);
    }

    fn assert(&mut self, condition: String, what: &str) {
        self.source += &format!("static_assert({condition}, \"{what} differs\");\n");
    }

    fn excused(&mut self, name: &str, optional: bool) -> bool {
        let may_lack = optional || self.headers.may_lack.iter().any(|start| name.starts_with(start));
        let excused = may_lack && !self.known.contains(name);
        self.lacking.extend(excused.then(|| name.to_owned()));
        excused
    }

    fn c_name<'n>(&self, name: &'n str) -> &'n str {
        self.headers.renamed.iter().find(|(rust, _)| *rust == name).map_or(name, |(_, c)| c)
    }

    fn c_type(&self, rust: &Type) -> String {
        self.c_type_in(rust, "")
    }

    /// With a `prefix`, a struct that Rust declares is Rust's version of it, and not the headers'.
    fn c_type_in(&self, rust: &Type, prefix: &str) -> String {
        let name = match rust {
            Type::Ptr(pointer) => return format!("{}*", self.c_type(&pointer.elem)),
            Type::Array(array) => {
                return format!("Field<{}[{}]>", self.c_type_in(&array.elem, prefix), number(&array.len));
            }
            Type::Path(path) => path.path.segments.last().unwrap().ident.to_string(),
            _ => panic!("only names, pointers and arrays can be checked"),
        };
        if let Some(alias) = self.rust.aliases.iter().find(|alias| alias.ident == name) {
            return self.c_type_in(&alias.ty, prefix);
        }
        if !prefix.is_empty() && self.rust.structs.iter().any(|item| item.ident == name) {
            return format!("{prefix}{name}");
        }
        let c = match name.as_str() {
            "c_void" => "void",
            "c_char" => "char",
            "u8" => "unsigned char",
            "u16" => "unsigned short",
            "c_int" | "i32" => "int",
            "c_uint" | "u32" => "unsigned",
            "u64" => "Word",
            "usize" => "size_t",
            "f32" => "float",
            other => self.c_name(other),
        };
        c.to_owned()
    }
}

fn applies_to(group: &str, major: u32) -> bool {
    let after = |word| group.rsplit_once(word).and_then(|(_, number)| number.parse::<u32>().ok());
    after("_OF_").is_none_or(|only| major == only) && after("_FROM_").is_none_or(|first| major >= first)
}

fn number(expression: &Expr) -> String {
    match expression {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(integer), .. }) => integer.base10_digits().into(),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => format!("-{}", number(&unary.expr)),
        _ => panic!("only literal numbers can be checked"),
    }
}

/// The `alignas` for a `#[repr(C, align(..))]`.
fn alignment(attributes: &[Attribute]) -> String {
    let mut alignas = String::new();
    for repr in attributes.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        let read = repr.parse_nested_meta(|meta| {
            if !meta.path.is_ident("C") {
                assert!(meta.path.is_ident("align"), "only repr(C) and align can be checked");
                let bytes;
                syn::parenthesized!(bytes in meta.input);
                alignas = format!("alignas({})", bytes.parse::<LitInt>()?);
            }
            Ok(())
        });
        read.expect("a repr");
    }
    alignas
}

fn alias(attributes: &[Attribute]) -> Option<String> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("doc")).find_map(|doc| {
        let mut alias = None;
        let read = doc.parse_nested_meta(|meta| {
            alias = Some(meta.value()?.parse::<LitStr>()?.value());
            Ok(())
        });
        read.ok().and(alias)
    })
}
