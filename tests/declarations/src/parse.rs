//! Reads a `sys.rs`. Anything that could not be checked is refused.

use syn::parse::ParseStream;
use syn::{ForeignItemFn, Ident, Item, ItemConst, ItemStruct, ItemType, Signature, braced};

#[derive(Default)]
pub struct Declarations {
    pub aliases: Vec<ItemType>,
    pub constants: Vec<ItemConst>,
    /// Those with a `repr`; the others never cross into C.
    pub structs: Vec<ItemStruct>,
    pub functions: Vec<Function>,
}

pub struct Function {
    pub signature: Signature,
    pub optional: bool,
}

pub fn declarations(source: &str) -> Declarations {
    let mut found = Declarations::default();
    for item in syn::parse_file(source).expect("the source is Rust").items {
        match item {
            Item::Use(_) => {}
            Item::Type(alias) => found.aliases.push(alias),
            Item::Const(constant) => found.constants.push(constant),
            Item::Struct(item) if item.attrs.iter().any(|a| a.path().is_ident("repr")) => found.structs.push(item),
            Item::Struct(_) | Item::Impl(_) => {}
            Item::Macro(item) if item.mac.path.is_ident("functions") => {
                found.functions.extend(item.mac.parse_body_with(tables).expect("a table of functions"));
            }
            _ => panic!("only aliases, constants, structs and `functions!` can be checked"),
        }
    }
    found
}

/// `Name { fn ..; } optional { fn ..; }`
fn tables(input: ParseStream) -> syn::Result<Vec<Function>> {
    let mut functions = Vec::new();
    while !input.is_empty() {
        let optional = input.parse::<Ident>()? == "optional";
        let table;
        braced!(table in input);
        while !table.is_empty() {
            functions.push(Function { signature: table.parse::<ForeignItemFn>()?.sig, optional });
        }
    }
    Ok(functions)
}
