//! Parses a crate into modules, and finds the file that defines what a path names.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

use super::sources::Sources;

/// The segments of a path, such as `crate::plan::Plan`.
type Segments = Vec<String>;

/// What one module defines and mentions, outside `#[cfg(test)]`.
#[derive(Default)]
struct Module<'ast> {
    file: String,
    children: Vec<&'ast syn::ItemMod>,
    defined: BTreeSet<String>,
    /// The names that `use` binds. One name can have several paths, one in each namespace.
    imports: Vec<(String, Segments)>,
    globs: Vec<Segments>,
    /// The paths in code and in private imports. A re-export is not among them.
    mentions: BTreeSet<Segments>,
    /// The names that patterns bind. A bare mention of one means the variable.
    variables: BTreeSet<String>,
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    conditions.filter(|list| list.path.is_ident("cfg")).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        condition == "test" || condition.starts_with("all(test,")
    })
}

impl Module<'_> {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (source, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree, is_reexport));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if source != "self" {
            path.push(source.to_string());
        }
        if !is_reexport {
            self.mentions.insert(path.clone());
        }
        self.imports.push((alias.unwrap_or_else(|| path[path.len() - 1].clone()), path));
    }

    /// Finds the paths in the arguments of a macro, which syn leaves as tokens. A lone lowercase name
    /// is skipped, because it may be a field or a variable.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut paths: Vec<Segments> = Vec::new();
        let mut colons = 0;
        for token in tokens {
            match (&token, paths.last_mut()) {
                (TokenTree::Ident(name), Some(path)) if colons == 2 => path.push(name.to_string()),
                (TokenTree::Ident(name), _) => paths.push(vec![name.to_string()]),
                (TokenTree::Group(group), _) => self.add_tokens(group.stream()),
                _ => {}
            }
            let is_colon = matches!(token, TokenTree::Punct(mark) if mark.as_char() == ':');
            colons = if is_colon { colons + 1 } else { 0 };
        }
        paths.retain(|path| path.len() > 1 || path[0].starts_with(char::is_uppercase));
        self.mentions.extend(paths);
    }
}

impl<'ast> Visit<'ast> for Module<'ast> {
    fn visit_item(&mut self, item: &'ast Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Union(item) => (&item.attrs, Some(&item.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Mod(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return,
        };
        if is_test_only(attributes) {
            return;
        }
        self.defined.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(child) => self.children.push(child),
            Item::Use(item) => {
                self.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited))
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.leading_colon.is_none() {
            self.mentions.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_pat_ident(&mut self, pattern: &'ast syn::PatIdent) {
        self.variables.insert(pattern.ident.to_string());
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    /// Only the arguments count: `#[error(..)]` does not mention a module named `error`.
    fn visit_attribute(&mut self, attribute: &'ast Attribute) {
        if let Ok(list) = attribute.meta.require_list() {
            self.add_tokens(list.tokens.clone());
        }
    }
}

/// What a path names.
enum Target {
    Module(Segments),
    Item { file: String },
}

/// The modules of a crate, by their paths from its root.
struct Crate<'ast>(BTreeMap<Segments, Module<'ast>>);

impl<'ast> Crate<'ast> {
    fn add(
        &mut self,
        files: &'ast BTreeMap<&str, syn::File>,
        path: Segments,
        file: &str,
        items: &'ast [Item],
    ) {
        let mut module = Module { file: file.into(), ..Module::default() };
        items.iter().for_each(|item| module.visit_item(item));
        for child in &module.children {
            let path = [&path[..], &[child.ident.to_string()]].concat();
            if let Some((_, items)) = &child.content {
                self.add(files, path, file, items);
                continue;
            }
            let stem = path.join("/");
            let candidates = [format!("{stem}.rs"), format!("{stem}/mod.rs")];
            let file = candidates.iter().find(|file| files.contains_key(file.as_str()));
            let file = file.unwrap_or_else(|| panic!("the module {stem} has no file"));
            self.add(files, path, file, &files[file.as_str()].items);
        }
        self.0.insert(path, module);
    }

    /// Follows `path` from the module `from`. Returns nothing for a path into another crate, and two
    /// targets for a name that is both a module and a function. `trail` holds the lookups in progress,
    /// since glob imports may lead in a circle.
    fn resolve(&self, from: &[String], path: &[String], trail: &mut Vec<Segments>) -> Vec<Target> {
        let Some((name, rest)) = path.split_first() else { return vec![Target::Module(from.into())] };
        let targets = match name.as_str() {
            "crate" => vec![Target::Module(Vec::new())],
            "self" => vec![Target::Module(from.into())],
            "super" => vec![Target::Module(from[..from.len().saturating_sub(1)].into())],
            _ => self.look_up(from, name, trail),
        };
        let module = targets.iter().find(|target| matches!(target, Target::Module(_)));
        match module {
            Some(Target::Module(module)) if !rest.is_empty() => self.resolve(module, rest, trail),
            // Only a type or a trait has members: `toml::Table` is not a member of a function `toml`.
            _ if !rest.is_empty() && name.starts_with(char::is_lowercase) => Vec::new(),
            _ => targets,
        }
    }

    fn look_up(&self, from: &[String], name: &str, trail: &mut Vec<Segments>) -> Vec<Target> {
        let module = &self.0[from];
        let full_path = [from, &[name.to_owned()]].concat();
        let mut targets = Vec::new();
        if self.0.contains_key(&full_path) {
            targets.push(Target::Module(full_path.clone()));
        }
        if module.defined.contains(name) {
            targets.push(Target::Item { file: module.file.clone() });
        }
        if trail.contains(&full_path) {
            return targets;
        }
        trail.push(full_path);
        for (_, path) in module.imports.iter().filter(|(alias, _)| alias == name) {
            targets.extend(self.resolve(from, path, trail));
        }
        for glob in &module.globs {
            if targets.is_empty() {
                targets = self.resolve(from, &[glob, &[name.to_owned()][..]].concat(), trail);
            }
        }
        trail.pop();
        targets
    }
}

/// For each file, the other files that it imports from, each with one path as an example.
pub type Imports = BTreeMap<String, BTreeMap<String, String>>;

/// Finds the imports between the files of the crate whose root is the file `root`.
pub fn imports(sources: &Sources, root: &str) -> Imports {
    let parse = |path: &str, text| syn::parse_file(text).unwrap_or_else(|error| panic!("{path}: {error}"));
    let rust = sources.iter().filter(|(path, _)| path.ends_with(".rs"));
    let files = rust.map(|(path, text)| (path.as_str(), parse(path, text))).collect();
    let mut modules = Crate(BTreeMap::new());
    modules.add(&files, Vec::new(), root, &files[root].items);

    let mut imports = Imports::new();
    for (from, module) in &modules.0 {
        let is_variable = |path: &Segments| path.len() == 1 && module.variables.contains(&path[0]);
        for path in module.mentions.iter().filter(|path| !is_variable(path)) {
            for target in modules.resolve(from, path, &mut Vec::new()) {
                if let Target::Item { file } = target
                    && file != module.file
                {
                    imports.entry(module.file.clone()).or_default().insert(file, path.join("::"));
                }
            }
        }
    }
    imports
}
