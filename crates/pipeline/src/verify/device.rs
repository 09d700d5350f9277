//! The part of a verification that runs on a GPU, and `gpu-check`.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use ckptforge_df11::group_for_device;
use ckptforge_engine::{
    self as engine, Checkpoint, Dtype, Executor, Prepared, Progress, Result, Spec, Tensor, some_of,
};
use ckptforge_formats::decode::{Decoded, Grid};
use ckptforge_formats::encode::BYTE_CODES;
use ckptforge_formats::{ScaleUse, df11};
use ckptforge_gpu::{Coded, Df11Kernel, Global, Gpu, GpuCheck, Operand, Tiles};
use rayon::prelude::*;

use super::checks::{Checks, Device};
use super::findings::{Failed, Verification, about};
use crate::error::Error;

/// Compares every CUDA kernel with the CPU, and if `is_timed` measures them. It needs no checkpoint.
pub fn gpu_check(
    official_ptx: Option<&Path>,
    is_timed: bool,
    progress: &Progress,
) -> Result<GpuCheck, Error> {
    Gpu::open(official_ptx).and_then(|gpu| gpu.check(is_timed, progress)).map_err(Error::new)
}

pub(super) struct Cuda {
    pub gpu: Gpu,
    /// The tensors that no kernel decodes.
    decoded_on_cpu: Mutex<BTreeSet<String>>,
}

impl Cuda {
    /// `None` only if `checks` asks for the CPU.
    pub fn open(checks: &Checks) -> Result<Option<Cuda>> {
        match (checks.device, checks.official_ptx.as_deref()) {
            (Device::Cpu, None) => Ok(None),
            (Device::Cpu, Some(_)) => {
                Err(engine::Error::rejected(Failed("--official-ptx needs --device cuda".into())))
            }
            (Device::Cuda, ptx) => Ok(Some(Cuda { gpu: Gpu::open(ptx)?, decoded_on_cpu: Mutex::default() })),
        }
    }

    /// Decodes every DF11 group with each kernel, and compares it with what the CPU decodes.
    /// The groups must have been found sound.
    pub fn check_groups(
        &self,
        checkpoint: &Checkpoint,
        executor: Executor,
        verification: &mut Verification,
    ) -> Result<()> {
        let names = df11::groups(&checkpoint.tensors);
        for kernel in self.gpu.df11_kernels() {
            let decoder =
                if kernel == Df11Kernel::Official { "dfloat11's kernel" } else { "ckptforge's kernel" };
            if names.is_empty() {
                if kernel == Df11Kernel::Official {
                    verification.warnings.push(format!("there is no DF11 group for {decoder}"));
                }
                continue;
            }
            let fault = |name: &&str| -> Result<Option<String>> {
                let group = group_for_device(name, checkpoint)?;
                executor.progress.expect(group.values.spec().bytes());
                let found = self.gpu.df11_mismatches(&group, kernel, executor)?;
                Ok(found
                    .first
                    .map(|first| format!("{name} ({} bytes, from value {})", found.count, first / 2)))
            };
            let faults: Vec<String> =
                names.par_iter().filter_map(|name| fault(name).transpose()).collect::<Result<_>>()?;
            let problem = (!faults.is_empty()).then(|| {
                format!("{decoder} and the CPU decode DF11 groups differently: {}", some_of(&faults))
            });
            let claim =
                format!("{} DF11 groups decode to the same bits with {decoder} as on the CPU", names.len());
            verification.conclude(claim, Vec::from_iter(problem));
        }
        Ok(())
    }

    /// One side of the comparison of `name`, whose first tensor on disk is `stored`.
    pub fn operand<'a>(
        &self,
        name: &str,
        stored: &Tensor,
        values: &'a Prepared,
        ceilings: Option<&'a Prepared>,
        decoded: Option<&Decoded>,
        executor: Executor,
    ) -> Result<Operand<'a>> {
        let number =
            BYTE_CODES.iter().find(|(dtype, _)| *dtype == stored.spec.dtype).map(|(_, number)| *number);
        if let Some(number) = number.filter(|_| decoded.is_none()) {
            return Ok(Operand::Unscaled(Coded {
                number,
                codes: executor.prepare(stored)?,
                scales: Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes()).prepared()?,
                zero_points: None,
                tiles: Tiles::spans(stored.spec.values().max(1)),
                global: Global::Times(1.0),
            }));
        }
        let Some(coded) = decoded.and_then(|decoded| decoded.coded.as_ref()) else {
            if stored.spec.float().is_none() {
                self.decoded_on_cpu.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
            }
            return Ok(Operand::Floats { values, ceilings });
        };
        let arithmetic = coded.arithmetic;
        let tensors = coded.prepare(executor)?;
        let reader = arithmetic.reader(&tensors);
        let tiles = match arithmetic.grid {
            Grid::Span(span) => Tiles::spans(span),
            Grid::Blocks { rows, width, block } => Tiles::blocks(rows, width, block),
        };
        let global = match reader.global_scale()? {
            Some(global) if arithmetic.scale_use == ScaleUse::DivideByGlobal => Global::Over(global),
            global => Global::Times(global.unwrap_or(1.0)),
        };
        Ok(Operand::Coded(Coded {
            number: arithmetic.number,
            codes: reader.codes.clone(),
            scales: reader.scales.clone(),
            zero_points: coded.zero_points.as_ref().map(|tensor| executor.prepare(tensor)).transpose()?,
            tiles,
            global,
        }))
    }

    /// Says which device it was, and what it did not do.
    pub fn disclose(self, checks: &Checks, verification: &mut Verification) {
        let mut on_cpu = vec!["headers, checksums and the structure of DF11 streams".to_owned()];
        if checks.against.is_some() || checks.base.is_some() {
            on_cpu.push(
                "replaying the recipe on the source, and the DF11 decoding that the device is compared with"
                    .into(),
            );
        } else {
            verification
                .warnings
                .push("without --against, only DF11 groups are decoded on the device".into());
        }
        let names = self.decoded_on_cpu.into_inner().unwrap_or_else(PoisonError::into_inner);
        let why = "no kernel reads their format, so these were decoded on the CPU";
        verification.warnings.extend(about(why, names));
        verification.device = Some(self.gpu.name().into());
        verification.on_cpu = on_cpu;
    }
}
