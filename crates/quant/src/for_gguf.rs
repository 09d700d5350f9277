//! What a quantize stage means when it is the last before a GGUF is written.

use ckptforge_engine::{Error, Result};
use clap::ValueEnum;

use crate::error::QuantError;
use crate::format::{Format, FormatName};
use crate::options::Quantize;

/// It is nearly lossless, and fits rows of any usual width.
const DEFAULT_MIX: &str = "q8_0";

impl Quantize {
    /// The name of the mix to write, which this fills in if the user left the format open. `None` for MXFP4 and NVFP4,
    /// whose codes a GGUF holds as they are. Any other format would be rounded and then decoded again, and is refused.
    pub fn resolve_mix(&mut self) -> Result<Option<&'static str>> {
        if !self.has_format() {
            self.format = FormatName::from_str(DEFAULT_MIX, true).ok();
        }
        let mix = match self.format {
            Some(FormatName::Mix(mix)) => mix.name.as_str(),
            Some(FormatName::Safetensors(Format::Mxfp4 | Format::Nvfp4)) => return Ok(None),
            _ => return Err(Error::rejected(QuantError::NotInGguf)),
        };
        let foreign = [
            ("--map", self.map.is_some()),
            ("--tier", self.tier.is_some()),
            ("--qtype", self.qtype.is_some()),
            ("--layout", self.layout.is_some()),
            ("--scale-rule", self.scale_rule.is_some()),
            ("--group-size", self.group_size.is_some()),
            ("--asymmetric", self.asymmetric),
        ];
        match foreign.into_iter().find(|(_, is_given)| *is_given) {
            Some((option, _)) => Err(Error::rejected(QuantError::NotForFormat {
                format: mix.into(),
                option,
                value: String::new(),
            })),
            None => Ok(Some(mix)),
        }
    }
}
