//! Reads the user's copy of dfloat11's kernel.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{GpuError, PtxProblem};

/// No more than this is read of the file. The real `decode.ptx` has 24 kB.
const MAX_BYTES: u64 = 4 << 20;

/// The types of the kernel's parameters: six pointers and three counts.
const PARAMETERS: [&str; 9] = [".u64", ".u64", ".u64", ".u64", ".u64", ".u64", ".u32", ".u32", ".u32"];

pub(crate) struct OfficialPtx {
    path: PathBuf,
    pub text: CString,
}

impl OfficialPtx {
    /// Reads the file, and fails unless its `decode` entry takes the arguments that this crate passes.
    pub fn read(path: &Path) -> Result<OfficialPtx, GpuError> {
        let refusal = |problem| GpuError::NotOfficial { path: path.into(), problem };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            .map_err(|error| refusal(PtxProblem::Unreadable(error)))?;
        let text = CString::new(bytes).ok().filter(|text| text.to_str().is_ok_and(has_entry));
        let text = text.ok_or_else(|| refusal(PtxProblem::NoEntry))?;
        Ok(OfficialPtx { path: path.into(), text })
    }

    pub fn refusal(&self, problem: PtxProblem) -> GpuError {
        GpuError::NotOfficial { path: self.path.clone(), problem }
    }
}

fn has_entry(ptx: &str) -> bool {
    let list = ptx.split_once(".entry decode(").and_then(|(_, rest)| rest.split_once(')'));
    list.is_some_and(|(list, _)| {
        list.split(',').map(|parameter| parameter.split_whitespace().nth(1)).eq(PARAMETERS.map(Some))
    })
}
