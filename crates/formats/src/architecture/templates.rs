//! Names with `*` for each number, so that one entry stands for a module of every layer.

use ckptforge_engine::names;
pub(crate) use ckptforge_engine::names::template;

/// `template` with the numbers of `name` in place of its stars.
pub(crate) fn numbered_as(template: &str, name: &str) -> String {
    let mut numbers = name.split('.').filter(|segment| names::number(segment).is_some());
    let fill = |segment| if segment == "*" { numbers.next().unwrap_or(segment) } else { segment };
    template.split('.').map(fill).collect::<Vec<_>>().join(".")
}

/// Whether `name` lies outside every numbered layer, as an embedding or a head does.
pub(crate) fn is_unnumbered(name: &str) -> bool {
    !name.split('.').any(|segment| names::number(segment).is_some())
}

/// The rest of `name`, if it lies beneath the module `scope`.
pub(super) fn beneath<'a>(name: &'a str, scope: &str) -> Option<&'a str> {
    name.strip_prefix(scope)?.strip_prefix('.')
}
