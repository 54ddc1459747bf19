//! The engine's imports point down the table in docs/architecture.md.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use kmirror_harness::files_with_extension;

/// Each module, with the number of its row.
fn layers(architecture: &str) -> HashMap<&str, usize> {
    let table = architecture.lines().skip_while(|line| !line.starts_with("| Modules |"));
    let cells = table.map_while(|row| row.strip_prefix('|')?.split('|').next());
    (cells.enumerate())
        .flat_map(|(row, cell)| cell.split('`').skip(1).step_by(2).map(move |name| (name, row)))
        .collect()
}

/// The first name of each path from the crate's root, or of each in a list.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    let code = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.flat_map(|line| line.split("crate::").skip(1)).flat_map(|path| {
        let list = path.strip_prefix('{').map(|list| list.split(", ").collect());
        list.unwrap_or(vec![path]).into_iter().filter_map(|path: &str| {
            path.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next()
        })
    })
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let nested = entries.filter(|path| path.is_dir()).flat_map(|path| sources(&path));
    nested.chain(files_with_extension(directory, "rs")).collect()
}

#[test]
fn no_module_imports_one_from_a_row_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let architecture = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let (layers, engine) = (layers(&architecture), root.join("engine/src"));
    let mut checked = 0;
    for file in sources(&engine).iter().filter(|file| **file != engine.join("lib.rs")) {
        let module = file.strip_prefix(&engine).unwrap().iter().next().unwrap().to_str().unwrap();
        let module = module.trim_end_matches(".rs");
        let row = layers.get(module).unwrap_or_else(|| panic!("the table lacks `{module}`"));
        for name in imports(&fs::read_to_string(file).unwrap()) {
            // What `lib.rs` exports would hide which module it comes from.
            let is_below = layers.get(name).map_or(name == "seeded", |other| other >= row);
            assert!(is_below, "{} imports crate::{name}", file.display());
            checked += 1;
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
}
