//! What one checkpoint holds, from its headers.

use std::collections::BTreeMap;

use ckptforge_engine::{Checkpoint, Dtype, Origin, Result, Spec, names};
use ckptforge_formats::loaders::Storage;
use ckptforge_formats::{Weight, df11, lift};
use ckptforge_rename::Family;
use serde::Serialize;
use serde_json::Value;

use crate::files::OneRank;
use crate::loaders::{Claim, Compatibility};
use crate::report::{ComponentReport, TensorInfo, Totals};

/// The result of [`inspect`](crate::inspect).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The whole checkpoint.
    pub input: Totals,
    /// The model family and dialect of its names, if a built-in key map accounts for them all.
    pub family: Option<Family>,
    /// For a GGUF, its `general.architecture`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub architecture: Option<String>,
    /// Its weights files.
    pub files: Vec<String>,
    /// For a folder of tensor-parallel ranks, how many. All else describes the merged model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<usize>,
    /// For an overlay, its base and its recipe. All else describes the tensors that it stores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlay: Option<OverlayInfo>,
    /// For a pipeline or an all-in-one file, the models in it. A pipeline's tensors and files are named after their
    /// component's folder, as in `vae/decoder.conv_in.weight`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<ComponentReport>,
    /// Its tensors by dtype.
    pub dtypes: BTreeMap<String, Totals>,
    /// How many weights each quantised layout holds; for `df11`, how many groups.
    pub layouts: BTreeMap<&'static str, usize>,
    /// The `quant_method` that its config states, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quant_method: Option<String>,
    /// What each loader makes of it, by its name. Loaders for other kinds of model are left out.
    pub compatibility: BTreeMap<String, Compatibility>,
    /// Its tensors, folded by layer.
    pub folded: Vec<Folded>,
    /// Every tensor.
    pub tensors: Vec<TensorInfo>,
    /// The metadata in its headers, without ckptforge's own.
    pub metadata: BTreeMap<String, String>,
    /// The kinds of the stages that made it, if ckptforge did.
    pub made_by: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
}

/// What an overlay records.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OverlayInfo {
    /// The checkpoint that it is laid over. An overlay knows that by its checksums, and holds no path.
    pub base: Totals,
    /// How many of the base's tensors the model has as they are.
    pub unchanged: usize,
    /// How many of the model's tensors are the base's bytes under another name or in another order.
    pub rearranged: usize,
    /// Whether the recipe ran on another checkpoint than the base.
    pub has_other_source: bool,
    /// The recipe, as the manifest has it.
    pub recipe: Value,
}

/// Tensors whose names differ only in their numbers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Folded {
    /// Such as `layers.{0..77}.self_attn.o_proj.weight`.
    pub name: String,
    /// Their dtype, as safetensors spells it.
    pub dtype: String,
    /// The shape of each. It is absent for byte streams that differ in length, as DF11's do.
    pub shape: Option<Vec<usize>>,
    /// How many there are.
    pub count: usize,
    /// Their total size in bytes.
    pub bytes: u64,
}

impl Inspection {
    /// What `layouts` calls FP8 that has no scale.
    pub(crate) const UNSCALED: &str = "fp8-unscaled";
}

pub(crate) fn describe(checkpoint: Checkpoint, origin: Origin) -> Result<Inspection> {
    let input = Totals::of(&checkpoint);
    let mut dtypes: BTreeMap<String, Totals> = BTreeMap::new();
    let mut tensors = Vec::new();
    for (name, tensor) in &checkpoint.tensors {
        dtypes.entry(tensor.spec.dtype.to_string()).or_default().add(&tensor.spec);
        tensors.push(TensorInfo::new(name.clone(), tensor.spec.clone(), false));
    }
    tensors.sort_by(|a, b| names::natural_order(&a.name, &b.name));

    let groups = df11::groups(&checkpoint.tensors);
    let folded = fold(&checkpoint, &groups);
    let mut layouts = BTreeMap::new();
    if !groups.is_empty() {
        layouts.insert(df11::NAME, groups.len());
    }

    let has_ranks = !origin.ranks.is_empty();
    let storage = Storage { is_single_file: origin.folder.is_none(), has_ranks, ..Storage::default() };
    let claim_of = Claim::of_stored(&checkpoint, storage);
    let model = lift(checkpoint, &origin)?;
    let unscaled = model.unscaled().into_iter().map(|_| Inspection::UNSCALED);
    for layout in model.weights.values().filter_map(Weight::layout_name).chain(unscaled) {
        *layouts.entry(layout).or_default() += 1;
    }
    let files = file_names(&origin);
    let made_by = stage_kinds(&origin);
    let mut warnings = origin.warnings;
    if origin.is_one_rank {
        warnings.push(OneRank(origin.path).to_string());
    }
    let unknowns = model.unknown_declarations().into_iter().chain(model.unknown_weights());
    warnings.extend(unknowns.map(|unknown| unknown.to_string()));

    Ok(Inspection {
        input,
        family: ckptforge_rename::identify(&model),
        architecture: None,
        files,
        ranks: has_ranks.then_some(origin.ranks.len()),
        overlay: None,
        components: ComponentReport::all_in(&model),
        dtypes,
        layouts,
        quant_method: model.quant_method().map(str::to_owned),
        compatibility: claim_of(&model).compatibility(),
        folded,
        tensors,
        made_by,
        metadata: model.metadata,
        warnings,
    })
}

pub(crate) fn file_names(origin: &Origin) -> Vec<String> {
    origin
        .files
        .iter()
        .map(|file| file.path().file_name().unwrap_or_default().to_string_lossy().into())
        .collect()
}

/// The kinds of the stages in the recorded recipe.
pub(crate) fn stage_kinds(origin: &Origin) -> Vec<String> {
    let stages = origin.manifest.iter().filter_map(|manifest| manifest.recipe["stage"].as_array()).flatten();
    stages.filter_map(|stage| stage.get("kind").and_then(Value::as_str)).map(str::to_owned).collect()
}

/// What tensors must have in common to be folded into one line.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    dtype: Dtype,
    shape: Option<Vec<usize>>,
}

fn fold(checkpoint: &Checkpoint, df11_groups: &[&str]) -> Vec<Folded> {
    // DF11's streams all differ in length, so their shapes are ignored, or no two layers would fold.
    let kind = |name: &str, spec: &Spec| {
        let is_stream = names::parent(name).is_some_and(|parent| df11_groups.binary_search(&parent).is_ok())
            && spec.dtype.bitsize() == 8;
        Kind { dtype: spec.dtype, shape: (!is_stream).then(|| spec.shape.clone()) }
    };
    let mut kinds: BTreeMap<_, Vec<(&String, u64)>> = BTreeMap::new();
    for (name, tensor) in &checkpoint.tensors {
        kinds.entry(kind(name, &tensor.spec)).or_default().push((name, tensor.spec.bytes()));
    }
    let mut lines = Vec::new();
    for (kind, members) in kinds {
        lines.extend(names::fold_with_bytes(members).into_iter().map(|line| (line, kind.clone())));
    }
    lines.sort();
    let folded = |(line, Kind { dtype, shape }): (names::Line, Kind)| Folded {
        name: line.name,
        dtype: dtype.to_string(),
        shape,
        count: line.count,
        bytes: line.bytes,
    };
    lines.into_iter().map(folded).collect()
}
