//! The crate's modules use only those above them in the table on its first page.

use std::path::Path;

fn sources(path: &Path) -> Vec<String> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            vec![std::fs::read_to_string(if path.exists() { path.into() } else { path.with_extension("rs") }).unwrap()]
        }
    }
}

#[test]
fn imports_point_down() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    if !folder.exists() {
        return longshore_testing::skip("it needs the sources");
    }
    let first_page = include_str!("../src/lib.rs");
    let listed = |prefix: &str, end: char| -> Vec<_> {
        first_page.lines().filter_map(|line| line.strip_prefix(prefix)?.split(end).next()).collect()
    };
    let order = listed("//! | `", '`');
    assert_eq!(order.len(), listed("mod ", ';').len());

    for (rank, module) in order.iter().enumerate() {
        let text = sources(&folder.join(module)).concat();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for path in line.split("crate::").skip(1) {
                let used = path.split(|c: char| !c.is_alphanumeric()).next().unwrap();
                assert!(order[..=rank].contains(&used), "{module} has `{}`", line.trim());
            }
        }
    }
}
