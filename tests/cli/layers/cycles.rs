//! No files of a crate import each other in a circle, so each can be read knowing only those below it.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use super::modules::{self, Imports};
use super::sources;

/// The shortest chain of imports that leads from `start` back to it, with `start` at both ends.
fn shortest_cycle<'a>(imports: &'a Imports, start: &'a str) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut chains = VecDeque::from([vec![start]]);
    while let Some(chain) = chains.pop_front() {
        for (next, _) in imports.get(chain[chain.len() - 1]).into_iter().flatten() {
            let longer = [&chain[..], &[next.as_str()]].concat();
            if next == start {
                return Some(longer);
            }
            if seen.insert(next) {
                chains.push_back(longer);
            }
        }
    }
    None
}

/// Describes enough cycles to cover every file that lies on one.
fn cycles(imports: &Imports) -> Vec<String> {
    let mut covered = BTreeSet::new();
    let mut cycles = Vec::new();
    for file in imports.keys() {
        if !covered.contains(file.as_str())
            && let Some(cycle) = shortest_cycle(imports, file)
        {
            let steps =
                cycle.windows(2).map(|pair| format!(" -> {} ({})", pair[1], imports[pair[0]][pair[1]]));
            cycles.push(format!("{file}{}", steps.collect::<String>()));
            covered.extend(cycle);
        }
    }
    cycles
}

/// Describes the cycles of the crate whose root is the file `root` in `folder`.
fn cycles_in(name: &str, folder: &Path, root: &str) -> Vec<String> {
    let imports = modules::imports(&sources::read(folder), root);
    assert!(!imports.is_empty(), "no imports were found in {name}");
    cycles(&imports).into_iter().map(|cycle| format!("{name}: {cycle}")).collect()
}

#[test]
fn no_files_of_a_crate_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for (name, folder) in sources::crates() {
        found.extend(cycles_in(&name, &folder.join("src"), "lib.rs"));
    }
    let benchmark = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/against_cp");
    found.extend(cycles_in("the benchmark", &benchmark, "main.rs"));
    assert!(found.is_empty(), "these files import each other:\n{}", found.join("\n"));
}

/// The cycles of a crate in which `a.rs` imports from `b/inner.rs`, whose text ends in `code`.
fn cycles_with(code: &str) -> Vec<String> {
    let example = sources::inline(&[
        ("lib.rs", "mod a; mod b; pub use a::A as Renamed; pub use a::*;"),
        ("a.rs", "use crate::b::B; pub struct A(B); pub fn make() {}"),
        ("b/mod.rs", "mod inner; pub use self::inner::B;"),
        ("b/inner.rs", &format!("pub struct B; {code}")),
    ]);
    cycles(&modules::imports(&example, "lib.rs"))
}

#[test]
fn a_cycle_is_found_however_the_import_is_written() {
    assert_eq!(cycles_with("use crate::a::A;"), ["a.rs -> b/inner.rs (crate::b::B) -> a.rs (crate::a::A)"]);
    for code in [
        "use crate::{Renamed as _};",
        "use crate::make;",
        "use crate::a::{self}; fn f() { a::make() }",
        "use crate::a::*; fn f() { make() }",
        "pub use crate::a::A; fn f(_: Vec<A>) {}",
        "fn f() { super::super::a::A::new(); }",
        "fn f() { assert!(g(crate::a::make())); }",
        "mod nested { use crate::a::A; }",
        "#[cfg(not(test))] use crate::a::A;",
    ] {
        assert_eq!(cycles_with(code).len(), 1, "{code}");
    }
}

#[test]
fn re_exports_tests_and_variables_make_no_cycle() {
    for code in [
        "pub use crate::a::A;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "impl B { #[cfg(test)] fn f(_: crate::a::A) {} }",
        "use crate::a::*; fn f(make: u8) -> u8 { make }",
        "use other_crate::a::A;",
    ] {
        assert_eq!(cycles_with(code), [""; 0], "{code}");
    }
}

#[test]
fn a_cycle_through_a_parent_and_two_children_is_found() {
    let example = sources::inline(&[
        ("lib.rs", "mod a; mod b; const N: u8 = 1; fn f() { a::f() }"),
        ("a.rs", "pub fn f() { super::b::f() }"),
        ("b.rs", "use super::N; pub fn f() {}"),
    ]);
    let expected = "a.rs -> b.rs (super::b::f) -> lib.rs (super::N) -> a.rs (a::f)";
    assert_eq!(cycles(&modules::imports(&example, "lib.rs")), [expected]);
}
