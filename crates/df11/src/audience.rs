//! Which loaders can run a checkpoint's groups as they are.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Dfloat11,
    /// The dfloat11 loader, but only with model code that names the experts as the files do.
    SameExpertNames,
    ComfyUi,
    Nobody,
}

impl Audience {
    /// The loaders, in the words of a summary.
    pub fn loaders(self, is_single_file: bool) -> &'static str {
        match self {
            Audience::Nobody => "only ckptforge: run `ckptforge decompress` before use",
            Audience::SameExpertNames if !is_single_file => {
                "dfloat11, only with model code that names the experts as these files do; any other loader needs `ckptforge decompress` first"
            }
            Audience::ComfyUi if is_single_file => {
                "ComfyUI-DFloat11-Extended, whose member order it follows; any other loader needs `ckptforge decompress` first"
            }
            _ => {
                "dfloat11 (DFloat11Model.from_pretrained); any other loader needs `ckptforge decompress` first"
            }
        }
    }

    /// Whether the loaders learn the groups from config.json.
    pub fn needs_config(self, is_single_file: bool) -> bool {
        match self {
            Audience::Dfloat11 => true,
            Audience::SameExpertNames => is_single_file,
            Audience::ComfyUi => !is_single_file,
            Audience::Nobody => false,
        }
    }
}
