//! An output head that shares the token embedding, and so is absent from the files.

use ckptforge_engine::names;

use crate::architecture::{Architecture, is_unnumbered};
use crate::model::Model;
use crate::{config, roles};

pub struct TiedHead<'a> {
    /// The name that the head's weight would have in the files.
    pub weight: String,
    pub embedding: &'a String,
}

impl Model {
    /// The head that shares an embedding, if that head is not stored.
    pub fn tied_head(&self) -> Option<TiedHead<'_>> {
        let by_general_rules = || {
            let embedding = roles::tied_embedding(&self.config, self.weights.keys())?;
            Some(TiedHead { weight: names::weight_of(roles::head_module()), embedding })
        };
        let Some(architecture) = Architecture::of(&self.config) else { return by_general_rules() };
        let Some((head, embedding)) = architecture.class.tied.first_key_value() else {
            return by_general_rules();
        };
        let find = |module: &str| {
            let wanted = names::weight_of(module);
            self.weights.keys().find(|name| is_unnumbered(name) && architecture.locate(name).name == wanted)
        };
        match find(embedding) {
            Some(_) if !self.is_tied(&architecture) || find(head).is_some() => None,
            Some(embedding) => Some(TiedHead { weight: names::weight_of(head), embedding }),
            None => by_general_rules(),
        }
    }

    /// Whether transformers ties the class's heads.
    pub(crate) fn is_tied(&self, architecture: &Architecture) -> bool {
        let stated = config::stated(&self.config, roles::TIE_KEY).and_then(|stated| stated.as_bool());
        stated.unwrap_or(architecture.entry.tied_by_default)
    }

    /// Whether `weight` is an output head that a config can tie to the embedding.
    pub fn can_be_tied(&self, weight: &str) -> bool {
        self.can_be_tied_by_name()(weight)
    }

    /// [`Model::can_be_tied`] for many weights. It looks up the architecture only once.
    pub fn can_be_tied_by_name(&self) -> impl Fn(&str) -> bool + use<> {
        let architecture = Architecture::of(&self.config);
        move |weight| {
            let module = names::module_of(weight);
            let is_known_head = |architecture: &Architecture| {
                let tied = &architecture.class.tied;
                let has_its_ending = |head: &String| names::split_last(head).1 == names::split_last(module).1;
                tied.keys().any(has_its_ending)
                    && tied.contains_key(names::module_of(&architecture.locate(weight).name))
            };
            module == roles::head_module() || architecture.as_deref().is_some_and(is_known_head)
        }
    }

    /// Whether a loader would replace a stored head by the embedding.
    pub fn ties_its_head(&self) -> bool {
        match Architecture::of(&self.config) {
            Some(architecture) => self.is_tied(&architecture),
            None => self.config.get(roles::TIE_KEY).is_some_and(|stated| stated == true),
        }
    }
}
