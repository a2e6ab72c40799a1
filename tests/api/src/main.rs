//! Prints the public API in a file of rustdoc's JSON, one item a line.

/// Auto traits that are unstable, or that no caller of an async client relies on. `Send`, `Sync` and
/// `Unpin` stay, since losing one is a break.
const UNLISTED_TRAITS: [&str; 5] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "UnsafeUnpin", "UnwindSafe"];

/// Methods that say no more than their `impl` line does.
const UNLISTED_METHODS: [&str; 6] = ["clone", "cmp", "eq", "fmt", "hash", "partial_cmp"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("usage: liftmq-api RUSTDOC_JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    for line in api.items().map(ToString::to_string).filter(|line| is_listed(line)) {
        println!("{line}");
    }
    Ok(())
}

fn is_listed(line: &str) -> bool {
    let path = line.strip_prefix("pub fn ").and_then(|rest| rest.split_once('(')).map(|(path, _)| path);
    let method =
        path.map(|path| path.split("<__").next().unwrap_or(path)).and_then(|path| path.rsplit("::").next());
    !method.is_some_and(|method| UNLISTED_METHODS.contains(&method))
        && !UNLISTED_TRAITS.iter().any(|name| line.contains(&format!("::{name} for ")))
}
