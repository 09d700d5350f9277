//! What a GGUF holds, from its headers, under its own names.

use std::collections::BTreeMap;

use ckptforge_engine::{clipped, names};
use ckptforge_gguf::Opened;

use super::claim::Claim;
use super::read::totals;
use crate::describe::{Folded, Inspection, file_names, stage_kinds};
use crate::report::TensorInfo;

pub(crate) fn inspect(Opened { gguf, origin, has_stale_record, .. }: Opened) -> Inspection {
    let mut inspection = Inspection {
        input: totals(&gguf),
        files: file_names(&origin),
        made_by: stage_kinds(&origin),
        compatibility: Claim::of(&gguf).compatibility(),
        metadata: gguf.keys.iter().map(|(name, value)| (name.clone(), value.to_string())).collect(),
        architecture: gguf.architecture().map(clipped),
        ..Inspection::default()
    };
    let mut alike: BTreeMap<_, Vec<(&String, u64)>> = BTreeMap::new();
    let mut undecodable = BTreeMap::new();
    for (name, entry) in &gguf.tensors {
        let spec = &entry.data.spec;
        inspection.dtypes.entry(entry.kind.to_string()).or_default().add(spec);
        if entry.is_in_blocks() {
            *inspection.layouts.entry(entry.kind.name).or_default() += 1;
        }
        if !entry.is_decodable() {
            undecodable.insert(entry.kind, format!("ckptforge does not decode {}", entry.kind));
        }
        let info = TensorInfo::new(name.clone(), spec.clone(), false);
        inspection.tensors.push(TensorInfo { dtype: entry.kind.to_string(), shape: entry.shape(), ..info });
        alike.entry((entry.kind, entry.shape())).or_default().push((name, spec.bytes()));
    }
    inspection.tensors.sort_by(|a, b| names::natural_order(&a.name, &b.name));
    for ((kind, shape), members) in alike {
        for names::Line { name, count, bytes, .. } in names::fold_with_bytes(members) {
            inspection.folded.push(Folded {
                name,
                dtype: kind.to_string(),
                shape: Some(shape.clone()),
                count,
                bytes,
            });
        }
    }
    let unnumbered = |line: &Folded| {
        line.name.replace(|letter: char| letter.is_ascii_digit() || "{},.".contains(letter), "")
    };
    inspection.folded.sort_by_cached_key(unnumbered);
    inspection.warnings.extend(undecodable.into_values());
    if has_stale_record {
        inspection.warnings.push(ckptforge_gguf::STALE_RECORD.into());
    }
    inspection
}
