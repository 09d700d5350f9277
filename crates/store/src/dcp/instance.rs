//! Reads the pickled instances of Python classes, of which `.metadata` consists.

use crate::limits::{NAME_BYTES, RANK};
use crate::torch::{Id, Object, Pickle};

/// A pickle can give many objects the same attributes, so a search among them must be short.
const MOST_ATTRIBUTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Instance<'a> {
    pickle: &'a Pickle,
    /// The class's name without its module, since PyTorch has moved these classes between modules.
    pub class: &'a str,
    /// What `__getstate__` returned.
    pub state: Option<Id>,
}

impl<'a> Instance<'a> {
    pub fn read(pickle: &'a Pickle, id: Id) -> Option<Instance<'a>> {
        let Object::Call(class, _) = pickle.objects.get(id) else { return None };
        let class = pickle.global(class)?.rsplit('.').next()?;
        Some(Instance { pickle, class, state: pickle.states.get(&id).copied() })
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&'a str, Id)> + use<'a> {
        let pickle = self.pickle;
        let pairs = self.state.and_then(|state| pickle.dict(state)).unwrap_or_default();
        pairs.iter().take(MOST_ATTRIBUTES).filter_map(|[name, value]| Some((pickle.text(*name)?, *value)))
    }

    pub fn get(&self, attribute: &str) -> Option<Id> {
        self.attributes().find(|(name, _)| *name == attribute).map(|(_, value)| value)
    }

    pub fn count(&self, attribute: &str) -> Option<u64> {
        self.pickle.count(self.get(attribute)?)
    }

    pub fn name(&self, attribute: &str) -> Option<&'a str> {
        name(self.pickle, self.get(attribute)?)
    }

    /// An attribute that is a `torch.Size`, a tuple or a list.
    pub fn sides(&self, attribute: &str) -> Option<Vec<usize>> {
        let pickle = self.pickle;
        let mut id = self.get(attribute)?;
        if let Object::Call(class, arguments) = pickle.objects.get(id)
            && pickle.global(class) == Some("torch.Size")
        {
            id = *pickle.list(arguments)?.first()?;
        }
        let sides = pickle.list(id).filter(|sides| RANK.check(sides.len()).is_ok())?;
        sides.iter().map(|side| usize::try_from(pickle.count(*side)?).ok()).collect()
    }
}

/// Text that is short enough for a name.
pub(super) fn name(pickle: &Pickle, id: Id) -> Option<&str> {
    pickle.text(id).filter(|text| NAME_BYTES.check(text.len()).is_ok())
}
