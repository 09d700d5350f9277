//! The tensors that a config calls for, and how their rows move on the way into a GGUF and back.

use std::ops::Range;

use ckptforge_engine::{PlanContext, Result, Spec, Tensor, limits, names, rearrange};

use super::definition::{Family, FixedType, Rule};
use super::error::FamilyError;
use super::scope::Scope;

const LAYER: &str = "{layer}";
const EXPERT: &str = "{expert}";

/// One tensor of a GGUF.
pub struct Place<'a> {
    pub name: String,
    pub rule: &'a Rule,
    /// The source weight's name, in which `{expert}` is still to be filled in.
    pub source: String,
    /// The shape of one source weight.
    pub shape: Vec<usize>,
    /// How many source weights are stacked, if any are.
    pub experts: Option<usize>,
    pub is_optional: bool,
    /// What the GGUF's values are more than the source's.
    pub offset: Option<f32>,
    rope: Option<usize>,
    cut: Option<Cut>,
}

struct Cut {
    heads: usize,
    rows: Range<usize>,
}

impl Family {
    /// Places that are cut from one weight come in the order of their rows.
    pub fn places(&self, scope: &Scope) -> Result<Vec<Place<'_>>, FamilyError> {
        let mut places = Vec::new();
        for layer in 0..scope.layers()? {
            let scope = scope.in_layer(layer);
            for (name, rule) in &self.tensors {
                if (layer == 0 || name.contains(LAYER)) && scope.allows(&rule.when)? {
                    places.push(self.place(name, rule, layer, &scope)?);
                }
            }
        }
        Ok(places)
    }

    fn place<'a>(
        &self,
        name: &str,
        rule: &'a Rule,
        layer: usize,
        scope: &Scope,
    ) -> Result<Place<'a>, FamilyError> {
        let experts = || {
            let is_usable = |count: &usize| *count > 0 && limits::EXPERTS.check(*count).is_ok();
            scope.read("experts", "from 1 to 65536", |value| {
                usize::try_from(value.as_u64()?).ok().filter(is_usable)
            })
        };
        let mut cut = None;
        if let Some(rule) = &rule.cut {
            cut = Some(Cut {
                heads: scope.size(&rule.heads)?,
                rows: scope.count(&rule.start)?..scope.size(&rule.end)?,
            });
        }
        Ok(Place {
            name: name.replace(LAYER, &layer.to_string()),
            rule,
            source: rule.from.replace(LAYER, &layer.to_string()),
            shape: rule.shape.iter().map(|side| scope.size(side)).collect::<Result<_, _>>()?,
            experts: rule.from.contains(EXPERT).then(experts).transpose()?,
            is_optional: rule.optional.is_some() && scope.allows(&rule.optional)?,
            offset: self.norm_offset.filter(|_| name.ends_with("norm.weight")),
            rope: rule.rope.as_ref().map(|size| scope.size(size)).transpose()?,
            cut,
        })
    }

    /// The names of the source weights, as [`names::template`] spells them.
    pub fn source_templates(&self) -> impl Iterator<Item = String> {
        self.tensors.values().map(|rule| rule.from.replace(LAYER, "*").replace(EXPERT, "*"))
    }
}

impl Place<'_> {
    pub fn sources(&self) -> impl Iterator<Item = String> {
        (0..self.experts.unwrap_or(1)).map(|expert| self.source.replace(EXPERT, &expert.to_string()))
    }

    pub fn fixed_type(&self) -> Option<FixedType> {
        if self.shape.len() == 1 { Some(FixedType::F32) } else { self.rule.r#type }
    }

    pub fn is_cut(&self) -> bool {
        self.cut.is_some()
    }

    pub fn shape_in_gguf(&self) -> Vec<usize> {
        let mut shape = match &self.cut {
            Some(cut) => vec![cut.heads, cut.rows.len(), self.shape[1]],
            None => self.experts.iter().chain(&self.shape).copied().collect(),
        };
        if self.rule.transpose {
            let last = shape.len() - 1;
            shape.swap(last - 1, last);
        }
        shape
    }

    /// Makes the GGUF's tensor of the `sources`, which have one dtype. Unless the place is transposed, only whole rows
    /// move, so they may be rows of blocks.
    pub fn arrange(&self, mut sources: Vec<Tensor>) -> Tensor {
        let dtype = sources[0].spec.dtype;
        let shape = sources[0].spec.shape.clone();
        let mut tensor = match self.experts {
            Some(experts) => Tensor::joined(Spec::new(dtype, [&[experts], &shape[..]].concat()), sources),
            None => sources.swap_remove(0),
        };
        if let Some(size) = self.rope {
            let order: Vec<usize> = (0..size).map(|row| row % 2 * (size / 2) + row / 2).collect();
            tensor = rearrange::permute_rows(&tensor, &order);
        }
        if let Some(Cut { heads, rows }) = &self.cut {
            let by_head = tensor.viewed_as(Spec::new(dtype, [*heads, shape[0] / heads, shape[1]]));
            tensor = rearrange::slice(&by_head, 1, rows.clone());
        }
        if self.rule.transpose { rearrange::transpose_each(&tensor) } else { tensor }
    }

    /// The inverse of [`Place::arrange`], but that a cut stays a cut.
    pub fn take_apart(&self, mut tensor: Tensor) -> Vec<Tensor> {
        if self.rule.transpose {
            tensor = rearrange::transpose_each(&tensor);
        }
        if let Some(size) = self.rope {
            let order: Vec<usize> = (0..size).map(|row| row % (size / 2) * 2 + row / (size / 2)).collect();
            tensor = rearrange::permute_rows(&tensor, &order);
        }
        let Some(experts) = self.experts else { return vec![tensor] };
        let spec = Spec::new(tensor.spec.dtype, self.shape.clone());
        let bytes = spec.bytes();
        let expert = |index: u64| tensor.bytes(index * bytes..(index + 1) * bytes).viewed_as(spec.clone());
        (0..experts as u64).map(expert).collect()
    }
}

/// The ways in which a model's tensors fail to fill the places.
#[derive(Default)]
pub struct Misfits {
    missing: Vec<String>,
    present: Vec<String>,
    shapes: Vec<String>,
    /// Whether a stack lacks an expert, so that the experts after it were not looked for.
    pub lacks_experts: bool,
}

impl Misfits {
    /// Whether the tensor `name` is there, with the shape that is `wanted` for `place`.
    pub fn fits(&mut self, place: &Place, name: &str, found: Option<&[usize]>, wanted: &[usize]) -> bool {
        if found.is_some() {
            self.present.push(name.into());
        }
        match found {
            Some(found) if found == wanted => return true,
            Some(found) => self.shapes.push(format!("`{name}` is {found:?}, not {wanted:?}")),
            None if place.is_optional => {}
            None => {
                self.missing.push(name.into());
                self.lacks_experts |= place.experts.is_some();
            }
        }
        false
    }

    pub fn report(self, context: &mut PlanContext) -> Result<()> {
        if !self.missing.is_empty() {
            context.problem(FamilyError::Missing(names::fold_absent(&self.missing, &self.present)));
        }
        if !self.shapes.is_empty() {
            context.problem(FamilyError::Shapes(self.shapes));
        }
        context.check()
    }
}
