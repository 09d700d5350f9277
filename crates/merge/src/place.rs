//! Finds the weight of each change, in the first view of the model that has them all.

use std::collections::BTreeMap;

use ckptforge_engine::{Result, Spec};
use ckptforge_formats::Modules;

use crate::adapter::Adapter;
use crate::base::Base;
use crate::changes::{Change, Kind, LowRank};
use crate::edit::Edit;
use crate::error::{Fault, Faults};
use crate::fit::{Fit, fits_stack};
use crate::index::Index;
use crate::spellings::SPELLINGS;
use crate::view::View;
use crate::vocabulary;

/// What an adapter does to one weight.
#[derive(Default)]
pub(crate) struct Edits {
    /// In the order in which they apply, so a replacement comes first.
    pub list: Vec<Edit>,
    /// The adapter's tensors that they are made of.
    pub tensors: Vec<String>,
    /// Whether PEFT trained a copy of the weight, which therefore is tied to no other.
    pub is_copy: bool,
}

pub(crate) struct Placement {
    pub view: View,
    /// By the names of the view.
    pub edits: BTreeMap<String, Edits>,
}

/// Places `changes`, which are all for one component. If no view has a place for each, returns what is wrong in
/// the view that has the most. `is_wide` is as for [`View::translated`].
///
/// One view must fit all the changes. Two dialects may give one name to different weights, as Wan's do with `norm2`.
pub(crate) fn place(
    adapter: &Adapter,
    changes: &[Change],
    base: &Base,
    is_wide: bool,
) -> Result<Result<Placement, Faults>> {
    let component = &SPELLINGS.components[changes[0].address.component];
    let is_in_model = |prefix: &&str| base.names().any(|name| name.starts_with(prefix));
    let prefixes: Vec<&str> =
        component.file.iter().map(String::as_str).filter(is_in_model).chain([""]).collect();
    let modules = Modules::of(&base.model.config);

    let mut best: Option<Faults> = None;
    let mut try_view = |view: View| -> Result<Option<Placement>> {
        let names = view.names(base);
        for is_as_loaded in [false, true].into_iter().filter(|as_loaded| !as_loaded || modules.has_facts()) {
            let spellings = |name: &str| {
                if is_as_loaded { modules.names_in_transformers(name) } else { vec![name.to_owned()] }
            };
            let entries =
                names.iter().flat_map(|name| spellings(name).into_iter().map(|spelling| (spelling, *name)));
            let attempt =
                Attempt { adapter, base, view: &view, modules: &modules, index: Index::new(entries) };
            let (edits, faults) = attempt.run(changes)?;
            if faults.is_empty() {
                return Ok(Some(Placement { view, edits }));
            }
            let demerit =
                |faults: &Faults| (faults.count(|fault| *fault == Fault::NoWeight), faults.count(|_| true));
            if best.as_ref().is_none_or(|best| demerit(&faults) < demerit(best)) {
                best = Some(faults);
            }
        }
        Ok(None)
    };
    for prefix in &prefixes {
        if let Some(placement) = try_view(View::stored(prefix))? {
            return Ok(Ok(placement));
        }
    }
    for prefix in &prefixes {
        for view in View::translated(base, prefix, is_wide)? {
            if let Some(placement) = try_view(view)? {
                return Ok(Ok(placement));
            }
        }
    }
    Ok(Err(best.unwrap_or_default()))
}

struct Attempt<'a> {
    adapter: &'a Adapter,
    base: &'a Base<'a>,
    view: &'a View,
    modules: &'a Modules<'a>,
    index: Index<'a>,
}

/// The weight that a change is for.
struct Target<'a> {
    name: &'a str,
    spec: Spec,
    /// The last segment of its name, if PEFT adapted it as a parameter, and not through its module.
    parameter: Option<&'a str>,
}

impl Target<'_> {
    fn is_stack(&self) -> bool {
        self.parameter.is_some() && self.spec.shape.len() == 3
    }
}

impl<'a> Attempt<'a> {
    fn run(&self, changes: &[Change]) -> Result<(BTreeMap<String, Edits>, Faults)> {
        let mut faults = Faults::default();
        let mut targets = Vec::new();
        for change in changes {
            match self.target(change) {
                Ok(target) => targets.push((change, target)),
                Err(fault) => faults.add(fault, &change.tensors),
            }
        }
        let are_stacks_transposed = are_stacks_transposed(&targets);
        // A replacement may have another size than the weight, and the other changes must fit that.
        targets.sort_by_key(|(change, _)| !matches!(change.kind, Kind::Replace(_)));

        let mut all: BTreeMap<String, Edits> = BTreeMap::new();
        for (change, mut target) in targets {
            let edits = all.entry(target.name.into()).or_default();
            match (&change.kind, edits.list.first().and_then(Edit::replacement)) {
                (_, Some(replacement)) => target.spec.shape = replacement.spec.shape.clone(),
                (Kind::Replace(named), None)
                    if vocabulary::is_resize(self.base.model, &target.spec, named.shape()) =>
                {
                    target.spec.shape = named.shape().into();
                }
                _ => {}
            }
            let is_replacement = matches!(change.kind, Kind::Replace(_));
            let is_second = edits.list.iter().any(|edit| edit.replacement().is_some() == is_replacement);
            match self.edit(change, &target, are_stacks_transposed)? {
                Ok(_) if is_second => faults.add(Fault::Twice, edits.tensors.iter().chain(&change.tensors)),
                Ok(edit) => edits.list.push(edit),
                Err(fault) => faults.add(fault, &change.tensors),
            }
            edits.tensors.extend(change.tensors.iter().cloned());
            let settings = self.adapter.settings_of(&change.address.whole);
            edits.is_copy |=
                is_replacement && settings.is_some_and(|(settings, name)| settings.is_copied(name));
        }
        Ok((all, faults))
    }

    fn target(&self, change: &Change) -> Result<Target<'a>, Fault> {
        let found = |name: &'a str, parameter| {
            Ok(Target { name, spec: self.view.values(self.base, name)?.spec, parameter })
        };
        let settings = self.adapter.settings_of(&change.address.whole);
        let parameters = settings.map_or(Vec::new(), |(settings, module)| settings.parameters_of(module));
        let mut candidates = Vec::new();
        if let Kind::LowRank(_) = &change.kind {
            for parameter in parameters {
                if let Some(name) = self.index.find_ending(&change.address, &format!(".{parameter}")) {
                    candidates.push(found(name, Some(parameter))?);
                }
            }
        }
        // PEFT names the adapters of a module's parameters only by how deep they are nested, so shapes must tell.
        if let (Kind::LowRank(low_rank), [first, _, ..]) = (&change.kind, &candidates[..]) {
            let mismatch =
                Fault::shape(&first.spec.shape, [&low_rank.up.tensor.spec, &low_rank.down.tensor.spec]);
            candidates.retain(|target| fits_parameter(low_rank, &target.spec.shape));
            match candidates.len() {
                0 => return Err(mismatch),
                1 => {}
                _ => return Err(Fault::SeveralParameters),
            }
        }
        match candidates.pop() {
            Some(target) => Ok(target),
            None => found(self.index.find(&change.address, change.parameter).ok_or(Fault::NoWeight)?, None),
        }
    }

    fn edit(
        &self,
        change: &Change,
        target: &Target,
        are_stacks_transposed: Option<bool>,
    ) -> Result<Result<Edit, Fault>> {
        if self.adapter.is_peft && self.modules.is_rearranged_by_transformers(target.name) {
            return Ok(Err(Fault::Rearranged));
        }
        let settings = self.adapter.settings_of(&change.address.whole);
        let scaling = settings.map(|(settings, module)| match target.parameter {
            Some(parameter) => settings.scaling(&format!("{module}.{parameter}")),
            None => settings.scaling(module),
        });
        let mut fit = Fit {
            weight: &target.spec,
            scaling: scaling.transpose()?,
            strength: self.adapter.strength,
            is_transposed: false,
            is_stack: target.is_stack(),
        };
        if let Kind::LowRank(low_rank) = &change.kind {
            if settings.is_some_and(|(settings, _)| settings.has_magnitudes != low_rank.magnitude.is_some()) {
                return Ok(Err(Fault::Magnitude));
            }
            fit.is_transposed = match (fit.is_stack, are_stacks_transposed) {
                (true, Some(is_transposed)) => is_transposed,
                (true, None) if fits_parameter(low_rank, &target.spec.shape) => {
                    return Ok(Err(Fault::SquareStack));
                }
                _ if target.parameter.is_some() || target.spec.shape.len() != 2 => false,
                _ if low_rank.is_embedding => true,
                // PEFT goes by the class of each module, and its `fan_in_fan_out` only records the last of them.
                _ => {
                    let stated = settings.is_some_and(|(settings, _)| settings.fan_in_fan_out);
                    self.modules.is_conv1d(target.name).unwrap_or(stated)
                }
            };
        }
        Ok(fit.edit(&change.kind))
    }
}

/// Whether `low_rank` fits a parameter of this `shape`, in either orientation if that is a stack.
fn fits_parameter(low_rank: &LowRank, shape: &[usize]) -> bool {
    match (shape, low_rank.up.shape(), low_rank.down.shape()) {
        ([rows, columns], [outputs, _], [_, inputs]) => (rows, columns) == (outputs, inputs),
        _ => fits_stack(low_rank, shape, false) || fits_stack(low_rank, shape, true),
    }
}

/// Whether the adapter sees the matrices of stacks as `[inputs, outputs]`. That depends on the model and on the version
/// of PEFT, but is the same for all stacks, so any whose matrices are not square tells.
fn are_stacks_transposed(targets: &[(&Change, Target)]) -> Option<bool> {
    targets.iter().filter(|(_, target)| target.is_stack()).find_map(|(change, target)| {
        let Kind::LowRank(low_rank) = &change.kind else { return None };
        let is_transposed = fits_stack(low_rank, &target.spec.shape, true);
        (is_transposed != fits_stack(low_rank, &target.spec.shape, false)).then_some(is_transposed)
    })
}
