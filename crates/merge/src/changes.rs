//! Sorts an adapter's tensors into changes, each to one parameter. This needs no model.

use std::collections::BTreeMap;

use ckptforge_engine::{Dtype, Result, Tensor};

use crate::adapter::Adapter;
use crate::arithmetic::Named;
use crate::error::{Fault, Faults, Problem};
use crate::spellings::{Address, Role, SPELLINGS};

pub(crate) struct Change {
    pub address: Address,
    pub parameter: Parameter,
    pub kind: Kind,
    /// The adapter's tensors that it is made of.
    pub tensors: Vec<String>,
}

/// Which parameter of its address a change is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Parameter {
    Weight,
    Bias,
    /// The address is that of the parameter.
    Itself,
}

pub(crate) enum Kind {
    Replace(Named),
    Add(Named),
    /// The bias of an up matrix, which is scaled as the product is.
    AddScaled {
        bias: Named,
        rank: usize,
        alpha: Option<f64>,
    },
    LowRank(Box<LowRank>),
}

pub(crate) struct LowRank {
    pub down: Named,
    pub up: Named,
    pub mid: Option<Named>,
    pub alpha: Option<f64>,
    /// PEFT's DoRA magnitude.
    pub magnitude: Option<Named>,
    /// kohya's DoRA magnitude.
    pub dora_scale: Option<Named>,
    pub is_embedding: bool,
}

/// The tensors of one module.
type Parts = BTreeMap<Role, Named>;

/// Fails unless every tensor of `adapter` is part of a change.
pub(crate) fn read(adapter: &Adapter) -> Result<Vec<Change>> {
    let mut faults = Faults::default();
    let mut changes = Vec::new();
    let mut modules: BTreeMap<&str, Parts> = BTreeMap::new();
    let mut is_adapter = adapter.is_peft && !adapter.tensors.is_empty();
    for (name, tensor) in &adapter.tensors {
        let named = Named { name: name.as_str().into(), tensor: tensor.clone() };
        if let Some(kind) = SPELLINGS.other_kind(name) {
            is_adapter = true;
            faults.add(Fault::OtherKind(kind.into()), [name]);
            continue;
        }
        // In PEFT's folders, a name such as `x.alpha` is that of a parameter which was saved whole.
        let is_saved = |role: Role| adapter.is_peft && role == Role::Alpha;
        match SPELLINGS.split(name).filter(|(_, role)| !is_saved(*role)) {
            Some((_, role)) if role != Role::Alpha && tensor.spec.float().is_none() => {
                is_adapter = true;
                faults.add(Fault::Dtype(tensor.spec.dtype.to_string()), [name]);
            }
            Some((module, role)) => {
                is_adapter |= role != Role::Alpha;
                if modules.entry(module).or_default().insert(role, named).is_some() {
                    faults.add(Fault::Twice, [name]);
                }
            }
            None if adapter.is_peft => changes.push(Change {
                address: SPELLINGS.address(name),
                parameter: Parameter::Itself,
                kind: Kind::Replace(named),
                tensors: vec![name.clone()],
            }),
            None => faults.add(Fault::Unknown, [name]),
        }
    }
    if !is_adapter {
        return Err(Problem::NoAdapter.at(&adapter.path));
    }
    // These faults come first, or the modules of their tensors would be reported again, as incomplete.
    faults.check(&adapter.path)?;
    let mut faults = Faults::default();
    for (module, parts) in modules {
        changes.extend(of_module(SPELLINGS.address(module), parts, &mut faults)?);
    }
    faults.check(&adapter.path)?;
    Ok(changes)
}

fn of_module(address: Address, mut parts: Parts, faults: &mut Faults) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    let mut push = |parameter, kind, tensors| {
        changes.push(Change { address: address.clone(), parameter, kind, tensors });
    };
    for (role, parameter, kind) in [
        (Role::Replacement, Parameter::Weight, Kind::Replace as fn(Named) -> Kind),
        (Role::Difference, Parameter::Weight, Kind::Add),
        (Role::BiasDifference, Parameter::Bias, Kind::Add),
    ] {
        if let Some(named) = parts.remove(&role) {
            let tensors = vec![named.name.to_string()];
            push(parameter, kind(named), tensors);
        }
    }
    if parts.is_empty() {
        return Ok(changes);
    }

    let tensors: Vec<String> = parts.values().map(|named| named.name.to_string()).collect();
    let is_embedding = parts.contains_key(&Role::EmbeddingDown);
    let (down, up) =
        if is_embedding { (Role::EmbeddingDown, Role::EmbeddingUp) } else { (Role::Down, Role::Up) };
    let (Some(down), Some(up)) = (parts.remove(&down), parts.remove(&up)) else {
        faults.add(Fault::Incomplete, tensors);
        return Ok(changes);
    };
    let mut alpha = None;
    if let Some(named) = parts.remove(&Role::Alpha) {
        alpha = scalar(&named.tensor)?;
        if alpha.is_none() {
            faults.add(Fault::BadAlpha, [&*named.name]);
        }
    }
    if let Some(bias) = parts.remove(&Role::UpBias) {
        let rank = down.shape().first().copied().unwrap_or_default();
        let tensors = vec![bias.name.to_string()];
        push(Parameter::Bias, Kind::AddScaled { bias, rank, alpha }, tensors);
    }
    let mid = parts.remove(&Role::Mid);
    let magnitude = parts.remove(&Role::Magnitude);
    let dora_scale = if magnitude.is_none() { parts.remove(&Role::DoraScale) } else { None };
    if !parts.is_empty() {
        faults.add(Fault::Twice, parts.values().map(|named| &*named.name));
    }
    let low_rank = LowRank { down, up, mid, alpha, magnitude, dora_scale, is_embedding };
    push(Parameter::Weight, Kind::LowRank(low_rank.into()), tensors);
    Ok(changes)
}

/// The value of a tensor that holds one finite number. Trainers write alpha as a float or as an integer.
fn scalar(tensor: &Tensor) -> Result<Option<f64>> {
    if tensor.spec.values() != 1 {
        return Ok(None);
    }
    let bytes = tensor.prepared()?.to_vec()?;
    let value = match tensor.spec.dtype {
        Dtype::F64 => bytes.first_chunk().map(|raw| f64::from_le_bytes(*raw)),
        Dtype::I64 => bytes.first_chunk().map(|raw| i64::from_le_bytes(*raw) as f64),
        Dtype::I32 => bytes.first_chunk().map(|raw| f64::from(i32::from_le_bytes(*raw))),
        _ => tensor.spec.float().map(|float| f64::from(float.load(&bytes)[0])),
    };
    Ok(value.filter(|value| value.is_finite()))
}
