//! The bus's imports run one way, as the folder map in `docs/architecture.md` has them.

use std::path::Path;

/// A layer may import those in the rows before its own.
const LAYERS: [&[&str]; 7] = [
    &["model"],
    &["transport"],
    &["presence"],
    &["services", "jobs", "events"],
    &["webhooks"],
    &["node"],
    &["handle"],
];

fn row_of(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&layer))
}

/// What follows each `crate::` in the code of a file, or of all under a folder.
fn imports(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| imports(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.chars().take_while(|character| character.is_alphanumeric()).collect()).collect()
}

#[test]
fn a_layer_imports_only_those_below_it() {
    let (mut checked, mut wrong) = (0, Vec::new());
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let layer = path.file_stem().unwrap().to_str().unwrap();
        for import in imports(&path).into_iter().filter(|import| import != layer) {
            checked += 1;
            if row_of(&import).is_none_or(|row| Some(row) >= row_of(layer)) {
                wrong.push(format!("{layer} imports crate::{import}"));
            }
        }
    }
    assert!(checked > 50 && wrong.is_empty(), "of {checked}: {wrong:#?}");
}
