//! The user's copy of dfloat11's kernel.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::GpuError;

/// Far more than the real one's 24 kB.
const MAX_BYTES: u64 = 4 << 20;

const PARAMETERS: [&str; 9] = [".u64", ".u64", ".u64", ".u64", ".u64", ".u64", ".u32", ".u32", ".u32"];

pub(crate) struct OfficialPtx {
    path: PathBuf,
    pub text: CString,
}

impl OfficialPtx {
    /// Fails unless it has an entry that takes the arguments which we will pass.
    pub fn read(path: &Path) -> Result<OfficialPtx, GpuError> {
        let refusal = |problem: String| GpuError::NotOfficial { path: path.into(), problem };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            .map_err(|error| refusal(error.to_string()))?;
        let text = CString::new(bytes).ok().filter(|text| text.to_str().is_ok_and(has_entry));
        let text = text.ok_or_else(|| refusal("it is not PTX with the DF11 kernel's entry".into()))?;
        Ok(OfficialPtx { path: path.into(), text })
    }

    pub fn refusal(&self, problem: String) -> GpuError {
        GpuError::NotOfficial { path: self.path.clone(), problem }
    }
}

fn has_entry(ptx: &str) -> bool {
    let list = ptx.split_once(".entry decode(").and_then(|(_, rest)| rest.split_once(')'));
    list.is_some_and(|(list, _)| {
        list.split(',').map(|parameter| parameter.split_whitespace().nth(1)).eq(PARAMETERS.map(Some))
    })
}
