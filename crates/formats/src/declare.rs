//! Keeps a model's config block and side files true while stages change its weights.

use std::collections::BTreeSet;

use ckptforge_engine::{Error, PlanContext, Result, names, some_of};

use crate::block::{Block, Home, KEY, Object, is_kv_cache_key};
use crate::clues::MX_BLOCK;
use crate::convention::Convention;
use crate::conventions::{self, kv_cache, modelopt};
use crate::error::FormatError;
use crate::model::{Census, Format, Model};
use crate::scheme::Granularity;
use crate::weight::Quantized;
use crate::{df11, unquantized};

impl Model {
    /// Describes the weights anew, unless they are stored as they were when last described.
    pub(crate) fn redeclare(&mut self, context: &mut PlanContext) -> Result<()> {
        let census = self.census();
        if census == self.declarations.described {
            return Ok(());
        }
        let block = self.next_block(&census);
        match block {
            Some(_) => self.warn_of_split_stacks(context),
            None => self.check_no_block_is_needed()?,
        }
        self.declare(block, context);
        Ok(())
    }

    /// Whether the weights, as they are now, have a block that describes them or can do without one.
    pub fn can_be_described(&self) -> bool {
        let census = self.census();
        census == self.declarations.described
            || self.next_block(&census).is_some()
            || self.check_no_block_is_needed().is_ok()
    }

    /// Describes the weights in a config that was written without regard to them. A model that is not wholly
    /// understood keeps what it declares.
    pub fn describe_anew(&mut self, context: &mut PlanContext) {
        let census = self.census();
        if census.quantized > 0 && self.unknowns().is_ok_and(|unknowns| unknowns.is_empty()) {
            let block = self.next_block(&census);
            if block.is_some() {
                self.declare(block, context);
            }
        }
    }

    /// Makes `block` the model's one description, and removes whatever else is no longer true.
    pub(crate) fn declare(&mut self, block: Option<Object>, context: &mut PlanContext) {
        let earlier = self.declared_convention().map(|convention| convention.name());
        // Loaders that read another file than config.json must find the new block there too.
        let is_kept = |home: &Home| matches!(home, Home::Header | Home::InFile { key: KEY, .. });
        let kept = self.declarations.blocks.drain(..).map(|block| block.home).filter(is_kept);
        let homes: Vec<Home> = [Home::usual()].into_iter().chain(kept).collect();
        if let Some(object) = block {
            let objects = std::iter::repeat_n(object, homes.len());
            self.declarations.blocks =
                homes.into_iter().zip(objects).map(|(home, object)| Block { home, object }).collect();
        }
        if self.declared_convention().map(|convention| convention.name()) != earlier {
            kv_cache::remove_scales(self, context);
        }
        for convention in conventions::ALL {
            convention.refine(self);
            convention.tidy(self);
        }
        self.remove_df11_config(context);
        self.declarations.described = self.census();
    }

    /// Declares the model a hybrid whose bit map has `layers`, and whose tier has `tier`. Its block
    /// keeps the other keys of `base`. Returns `None` if the weights are no such hybrid.
    pub fn declare_hybrid(
        &mut self,
        base: Object,
        layers: &BTreeSet<u32>,
        tier: BTreeSet<String>,
        context: &mut PlanContext,
    ) -> Option<()> {
        let block = modelopt::hybrid::describe(self, base, layers)?;
        modelopt::tier::set(self, tier);
        self.declare(Some(block), context);
        Some(())
    }

    /// The block for weights with this census, or `None` if no loader has a block for them.
    pub(crate) fn next_block(&self, census: &Census) -> Option<Object> {
        if census.formats.is_empty() {
            return None;
        }
        let before = &self.declarations.described.formats;
        let declared = self.declared_convention();
        if declared.is_some_and(|declared| declared.is_read_only()) && !census.formats.is_disjoint(before) {
            return None;
        }
        let earlier = self.declarations.blocks.first().map(|block| &block.object);
        let updated = || declared?.update(self, earlier?.clone());
        let describe = |convention: &'static dyn Convention| {
            let own =
                earlier.filter(|_| declared.is_some_and(|declared| declared.name() == convention.name()));
            let mut block = convention.describe(self, own)?;
            let kv_cache = own.into_iter().flatten().filter(|(key, _)| is_kv_cache_key(key));
            block.extend(kv_cache.map(|(key, value)| (key.clone(), value.clone())));
            Some(block)
        };
        if census.formats == *before
            && let Some(block) = updated()
        {
            return Some(block);
        }
        let owners: BTreeSet<&str> = census.formats.iter().map(|format| format.convention).collect();
        let candidates =
            conventions::ALL.iter().copied().filter(|convention| owners.contains(convention.name()));
        let described = candidates.chain(declared).find_map(describe);
        described.or_else(|| census.formats.is_subset(before).then(updated)?)
    }

    /// The convention of the block that loaders prefer.
    pub(crate) fn declared_convention(&self) -> Option<&'static dyn Convention> {
        conventions::read(self.declarations.blocks.first()?).map(|(convention, _)| convention)
    }

    /// Without a block, some formats cannot be told, and the scales' shapes tell only the usual block sizes.
    fn check_no_block_is_needed(&self) -> Result<()> {
        if let Some(declared) = self.declared_convention() {
            let needs_it = |weight: &Quantized| {
                let is_own = weight.layout.convention == declared.name() && weight.unpacker.is_some();
                let was_there = self.declarations.described.formats.contains(&Format::of(weight));
                was_there && (declared.is_read_only() || is_own)
            };
            let weights =
                names::fold(self.quantized().filter(|(_, weight)| needs_it(weight)).map(|(name, _)| name));
            if !weights.is_empty() {
                return Err(Error::rejected(FormatError::BlockLost { method: declared.name(), weights }));
            }
        }
        let unusual =
            self.quantized().filter_map(|(name, weight)| Some((name, weight.scheme.granularity.block()?)));
        let unusual: Vec<_> =
            unusual.filter(|(_, size)| ![Granularity::DEFAULT_BLOCK, MX_BLOCK].contains(size)).collect();
        let Some(&(_, block)) = unusual.first() else { return Ok(()) };
        let weights = names::fold(unusual.iter().map(|(name, _)| name));
        Err(Error::rejected(FormatError::BlockSizeLost { block, weights }))
    }

    fn warn_of_split_stacks(&self, context: &mut PlanContext) {
        let stacks = names::fold(unquantized::split_stacks(self));
        if !stacks.is_empty() {
            context.warn(format!(
                "loaders take all of a layer's experts in one format, and will not load these plain stacks beside quantised ones: {}",
                some_of(&stacks)
            ));
        }
    }

    /// A lifted model has no DF11 groups, so a pattern_dict in its config names plain weights, by the
    /// names and formats that they had.
    pub(crate) fn remove_df11_config(&mut self, context: &mut PlanContext) {
        let in_config = self.config.values.shift_remove(df11::CONFIG_KEY).is_some();
        let in_header = self.metadata.remove(df11::CONFIG_KEY).is_some();
        if in_config || in_header {
            context.warn(format!(
                "`{}` is removed, since no file holds the groups that it names",
                df11::CONFIG_KEY
            ));
        }
    }
}
