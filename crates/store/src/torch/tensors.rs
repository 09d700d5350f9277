//! Finds the tensors among a pickle's objects, and names them.

use std::collections::HashSet;

use safetensors::Dtype;

use super::dtypes::dtype;
use super::heap::{Id, Object};
use super::objects::Pickle;
use crate::error::{TorchFault, UnsupportedTensor, clipped};
use crate::limits::{NAME_BYTES, NESTING, PICKLE_BYTES, RANK};
use crate::training::TRAINING;

/// Containers can hold themselves, or each other many times over. So the walk stops once its findings take
/// this many times the memory of the pickle.
const MAX_GROWTH: usize = 64;

/// A tensor as a view of a storage. The offset and the strides count values.
pub(super) struct View {
    pub storage: String,
    pub dtype: Dtype,
    pub offset: u64,
    pub shape: Vec<usize>,
    pub strides: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Found {
    pub tensors: Vec<(String, View)>,
    /// The names of what is not a tensor and holds none.
    pub others: Vec<String>,
    /// The key that seems to hold the weights, where other keys hold tensors too.
    pub beside_others: Option<&'static str>,
    /// The tensors, and the modules, that cannot be read.
    pub unreadable: Vec<(String, TorchFault)>,
    bytes: usize,
}

/// Nested keys are joined by dots. A wrapper such as `state_dict` is dropped if it holds every tensor.
pub(super) fn collect(pickle: &Pickle) -> Result<Found, TorchFault> {
    let mut found = Found::default();
    found.visit(pickle, pickle.root, String::new(), 0)?;
    if found.tensors.iter().all(|(name, _)| name.is_empty()) {
        let named = found.unreadable.into_iter().find(|(name, _)| !name.is_empty());
        return Err(named.map_or(TorchFault::NoTensors, |(_, fault)| fault));
    }
    let mut names = HashSet::new();
    if let Some((name, _)) = found.tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(TorchFault::SameName(clipped(name)));
    }
    // In a flat state dict, `model.` begins the tensors' own names, and must stay.
    let Object::Dict(top) = pickle.objects.get(pickle.root) else { return Ok(found) };
    let is_wrapper = |key: &&str| {
        let is_it = |[name, value]: &[Id; 2]| {
            pickle.text(*name) == Some(key) && matches!(pickle.objects.get(*value), Object::Dict(_))
        };
        top.as_chunks().0.iter().any(is_it)
    };
    for key in TRAINING.model_keys.saved.iter().map(String::as_str).filter(is_wrapper) {
        let prefix = format!("{key}.");
        match found.tensors.iter().filter(|(name, _)| name.starts_with(&prefix)).count() {
            0 => continue,
            count if count < found.tensors.len() => found.beside_others = Some(key),
            _ => {
                let unreadable = found.unreadable.iter_mut().map(|(name, _)| name);
                let names = found.tensors.iter_mut().map(|(name, _)| name).chain(unreadable);
                names
                    .filter(|name| name.starts_with(&prefix))
                    .for_each(|name| name.replace_range(..prefix.len(), ""));
            }
        }
        break;
    }
    Ok(found)
}

impl Found {
    fn visit(&mut self, pickle: &Pickle, id: Id, name: String, depth: usize) -> Result<(), TorchFault> {
        self.bytes += name.len() + size_of::<(String, View)>();
        let is_bounded = NESTING.check(depth).and(PICKLE_BYTES.check(self.bytes)).is_ok();
        if !is_bounded || self.bytes > MAX_GROWTH * pickle.bytes {
            return Err(TorchFault::Damaged("its containers are nested without end".into()));
        }
        let tensors_before = self.tensors.len();
        let others_before = self.others.len();
        let inner = |key: String| if name.is_empty() { key } else { format!("{name}.{key}") };
        match pickle.objects.get(id) {
            Object::Dict(items) => {
                for (place, [key, value]) in items.as_chunks().0.iter().enumerate() {
                    let key = match pickle.objects.get(*key) {
                        Object::Text(text) | Object::Global(text) => text.to_owned(),
                        Object::Int(number) => number.to_string(),
                        _ => place.to_string(),
                    };
                    self.visit(pickle, *value, inner(key), depth + 1)?;
                }
            }
            Object::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.visit(pickle, *item, inner(index.to_string()), depth + 1)?;
                }
            }
            Object::Call(function, arguments) => match rebuild(pickle, function, arguments, 0) {
                Ok(Some(view)) => {
                    self.bytes += view.storage.len() + 16 * view.shape.len();
                    self.tensors.push((name.clone(), view));
                }
                Ok(None) if pickle.modules.contains(&id) => {
                    self.unreadable.push((name.clone(), TorchFault::WholeObject(clipped(&name))))
                }
                Ok(None) => {}
                Err(kind) => {
                    self.unreadable.push((name.clone(), TorchFault::Tensor { tensor: clipped(&name), kind }))
                }
            },
            _ => {}
        }
        if self.tensors.len() == tensors_before {
            // A container without tensors is named once, in place of everything in it.
            self.others.truncate(others_before);
            self.others.push(name);
        }
        Ok(())
    }
}

/// The tensor that is all a pickle holds; `None` if it holds something else.
pub(super) fn lone(pickle: &Pickle) -> Result<Option<View>, UnsupportedTensor> {
    match pickle.objects.get(pickle.root) {
        Object::Call(function, arguments) => rebuild(pickle, function, arguments, 0),
        _ => Ok(None),
    }
}

/// The tensor that a call makes; `None` if it makes something else.
fn rebuild(
    pickle: &Pickle,
    function: Id,
    arguments: Id,
    depth: usize,
) -> Result<Option<View>, UnsupportedTensor> {
    let Some(function) = pickle.global(function).filter(|name| name.starts_with("torch.")) else {
        return Ok(None);
    };
    let Some((_, kind)) = function.rsplit_once("._rebuild_") else { return Ok(None) };
    if kind.starts_with("sparse") {
        return Err(UnsupportedTensor::Sparse);
    }
    if kind.starts_with("meta") {
        return Err(UnsupportedTensor::Meta);
    }
    let unknown = || UnsupportedTensor::Constructor(function.into());
    let is_plain =
        |class: &Id| matches!(pickle.global(*class), Some("torch.Tensor" | "torch.nn.parameter.Parameter"));
    let (function, arguments) =
        match (kind, pickle.list(arguments).filter(|_| depth < 4).ok_or_else(unknown)?) {
            ("tensor" | "tensor_v2" | "tensor_v3", arguments) => {
                return view(pickle, kind, arguments).map(Some);
            }
            ("parameter" | "parameter_with_state", [tensor, ..]) => match pickle.objects.get(*tensor) {
                Object::Call(function, arguments) => (function, arguments),
                _ => return Err(unknown()),
            },
            ("from_type_v2", [function, class, arguments, ..]) if is_plain(class) => (*function, *arguments),
            _ => return Err(unknown()),
        };
    rebuild(pickle, function, arguments, depth + 1)?.map(Some).ok_or_else(unknown)
}

/// The arguments are storage, offset, shape, strides, gradient flag and hooks; then a dtype in `v3`; then flags.
fn view(pickle: &Pickle, kind: &str, arguments: &[Id]) -> Result<View, UnsupportedTensor> {
    let odd = || UnsupportedTensor::Arguments;
    let [storage, offset, shape, strides, rest @ ..] = arguments else { return Err(odd()) };
    let storage = Storage::read(pickle, *storage).ok_or_else(odd)?;
    let (type_name, flags) = match (kind, rest) {
        ("tensor_v3", [_, _, dtype, flags @ ..]) => (pickle.global(*dtype).ok_or_else(odd)?, flags.first()),
        _ => (storage.class, rest.get(2)),
    };
    if flags.is_some_and(|flags| matches!(pickle.objects.get(*flags), Object::Dict(set) if !set.is_empty())) {
        return Err(UnsupportedTensor::LazyView);
    }
    let rank = [shape, strides].map(|sides| pickle.list(*sides).map_or(0, <[Id]>::len));
    RANK.check(rank[0].max(rank[1])).map_err(|_| UnsupportedTensor::Rank)?;
    let shape = pickle.counts(*shape).ok_or_else(odd)?;
    let strides = pickle.counts(*strides).ok_or_else(odd)?;
    Ok(View {
        storage: storage.key.into(),
        dtype: dtype(type_name).ok_or_else(|| UnsupportedTensor::Dtype(type_name.into()))?,
        offset: pickle.count(*offset).filter(|_| shape.len() == strides.len()).ok_or_else(odd)?,
        shape: shape.into_iter().map(|size| size as usize).collect(),
        strides,
    })
}

/// A reference to a run of bytes outside the pickle.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    class: &'a str,
    values: u64,
}

impl Storage<'_> {
    /// From `("storage", class, key, device, values)`. Very old files add a view, which must be `None`.
    pub fn read(pickle: &Pickle, id: Id) -> Option<Storage<'_>> {
        let Object::Persistent(reference) = pickle.objects.get(id) else { return None };
        let [_, class, key, _, values, view @ ..] = pickle.list(reference)? else { return None };
        let storage = Storage {
            key: pickle.text(*key).filter(|key| NAME_BYTES.check(key.len()).is_ok())?,
            class: pickle.global(*class)?,
            values: pickle.count(*values)?,
        };
        view.first().is_none_or(|view| matches!(pickle.objects.get(*view), Object::Other)).then_some(storage)
    }

    pub fn bytes(&self) -> Option<u64> {
        self.values.checked_mul(dtype(self.class)?.bitsize() as u64 / 8)
    }
}
