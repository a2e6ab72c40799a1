//! Wraps each Rust block of the README and the manual in a function, for `src/lib.rs` to include.
//! The README's block is also `src/main.rs`.
//!
//! A comment on the line before a block lists the variables that it takes for granted:
//! `<!-- given producer: DefaultProducer, token: String -->`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Both are links into the repository, which `cargo package` follows.
    let (readme, docs) = (Path::new("README.md"), Path::new("docs"));
    println!("cargo::rerun-if-changed={}\ncargo::rerun-if-changed={}", readme.display(), docs.display());
    let mut pages =
        fs::read_dir(docs)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.push(readme.to_owned());

    let (mut code, out) = (String::new(), PathBuf::from(env::var("OUT_DIR")?));
    for page in pages {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('-', "_");
        let text = fs::read_to_string(&page)?;
        let lines: Vec<_> = text.lines().collect();
        for start in (1..lines.len()).filter(|index| lines[*index].starts_with("```rust")) {
            let given =
                lines[start - 1].strip_prefix("<!-- given ").and_then(|rest| rest.strip_suffix(" -->"));
            let block = lines[start + 1..].iter().take_while(|line| **line != "```");
            // Outside a test build, the compiler would leave a test function unchecked.
            let block: Vec<_> = block.filter(|line| !line.starts_with("#[tokio::test")).copied().collect();
            let (line, given, block) = (start + 1, given.unwrap_or_default(), block.join("\n"));
            if page == readme {
                let address = "&std::env::args().nth(1).ok_or(\"give an address\")?";
                fs::write(out.join("readme.rs"), block.replace("\"127.0.0.1:9876\"", address))?;
            }
            let prelude = if name == "bus" { "on_the_bus" } else { "on_the_client" };
            writeln!(code, "mod {name}_line_{line} {{\nuse crate::{prelude}::*;")?;
            writeln!(code, "async fn run({given}) -> Result<(), BoxError> {{\n{block};\nOk(())\n}}\n}}")?;
        }
    }
    Ok(fs::write(out.join("blocks.rs"), code)?)
}
