//! MXFP8, MXFP4, NVFP4 and NF3.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::grouped::{Grouped, nvfp4_global_scale};
use ckptforge_codec::packing::{self, TILE_ROWS};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Isa, Losses};
use ckptforge_engine::{Access, Dtype, Prepared, Result, Scan, Spec, Tensor, Transform, Units, rearrange};

use super::amax::Amax;
use super::source::{BLOCK_FACTOR, Source, Unencoded, dtype_of_codes, read_units};
use crate::conventions::comfy::is_tiled;
use crate::layout::{Layout, ScaleUse};
use crate::repack;

/// The scans of the weights that share one global scale.
#[derive(Clone, Default)]
struct Siblings(Arc<[Amax]>);

impl Siblings {
    fn scans(&self) -> Vec<&Scan> {
        self.0.iter().map(Amax::scan).collect()
    }

    fn global_scale(&self) -> f32 {
        nvfp4_global_scale(self.0.iter().map(|amax| amax.of_span(0)).fold(0.0, f32::max))
    }
}

/// Returns the codes and the scales.
pub(super) fn encode(weight: Unencoded, format: Grouped, layout: &Layout) -> Vec<Tensor> {
    Groups { source: weight.source, format, siblings: Siblings::default(), is_tiled: is_tiled(layout) }
        .tensors(weight.tensor)
        .into()
}

/// The same for a stack whose matrices are first transposed. Each group's codes get an axis of their own.
pub(super) fn encode_transposed(weight: Unencoded, format: Grouped, layout: &Layout) -> Vec<Tensor> {
    let mut tensors =
        encode(Unencoded { tensor: rearrange::transpose_each(&weight.tensor), ..weight }, format, layout);
    let group_bytes = format.group() * format.number().bits() / 8;
    let spec = Spec::new(tensors[0].spec.dtype, [&tensors[1].spec.shape[..], &[group_bytes]].concat());
    tensors[0] = tensors[0].clone().viewed_as(spec);
    tensors
}

/// The global scale of the NVFP4 weights that a server fuses. They hold one and the same tensor, so a
/// later stage can tell that their scales are equal without computing them.
#[derive(Clone)]
pub(super) struct SharedScale {
    siblings: Siblings,
    tensor: Tensor,
}

impl SharedScale {
    pub fn new(siblings: Arc<[Amax]>, scale_use: ScaleUse) -> SharedScale {
        let siblings = Siblings(siblings);
        let is_divisor = scale_use == ScaleUse::DivideByGlobal;
        let spec = Spec::new(Dtype::F32, if is_divisor { &[1][..] } else { &[] });
        let global = GlobalScale { siblings: siblings.clone(), is_divisor };
        let [tensor] = Tensor::computed(global, [], Units { count: 1, cost: 4 }, [(spec, 4)]);
        SharedScale { siblings, tensor }
    }
}

/// Returns the codes, the scales and the global scale.
pub(super) fn encode_nvfp4(weight: Unencoded, global: SharedScale, layout: &Layout) -> Vec<Tensor> {
    let is_tiled = is_tiled(layout);
    let format = if is_tiled { Grouped::ComfyNvfp4(1.0) } else { Grouped::Nvfp4(1.0) };
    let groups = Groups { source: weight.source, format, siblings: global.siblings, is_tiled };
    let [codes, scales] = groups.tensors(weight.tensor);
    vec![codes, scales, global.tensor]
}

struct Groups {
    source: Source,
    format: Grouped,
    siblings: Siblings,
    /// Whether to write ComfyUI's order. A unit is then a band of tiles, and otherwise one group.
    is_tiled: bool,
}

impl Groups {
    fn tensors(self, values: Tensor) -> [Tensor; 2] {
        let group = self.format.group();
        let number = self.format.number();
        let (width, rows) = values.spec.shape.split_last().expect("a matrix, or a stack of them");
        let scale_dtype = if matches!(self.format, Grouped::Mxfp8(_) | Grouped::Mxfp4(_)) {
            Dtype::U8
        } else {
            Dtype::F8_E4M3
        };
        let codes = Spec::new(dtype_of_codes(number), [rows, &[width * number.bits() / 8]].concat());
        let scales = Spec::new(scale_dtype, [rows, &[width / group]].concat());
        if self.is_tiled {
            let band = TILE_ROWS * width;
            let tiled = repack::tiled_shape([rows[0], width / group]);
            let units = Units {
                count: (tiled[0] / TILE_ROWS) as u64,
                cost: (band * self.source.float.size()) as u64,
            };
            let scales = (Spec::new(scale_dtype, tiled), (TILE_ROWS * tiled[1]) as u64);
            return Tensor::computed(
                self,
                [values],
                units,
                [(codes, (band * number.bits() / 8) as u64), scales],
            );
        }
        let units = Units { count: scales.values(), cost: (group * self.source.float.size()) as u64 };
        Tensor::computed(self, [values], units, [(codes, (group * number.bits() / 8) as u64), (scales, 1)])
    }
}

impl Transform for Groups {
    fn block_factor(&self) -> u64 {
        BLOCK_FACTOR
    }

    fn weight_name(&self) -> Option<&Arc<str>> {
        Some(&self.source.name)
    }

    fn access(&self) -> Access {
        Access::InOrder
    }

    fn scans(&self) -> Vec<&Scan> {
        self.siblings.scans()
    }

    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let [codes, scales] = outputs else { unreachable!("two outputs") };
        if !self.is_tiled {
            return self.encode(&inputs[0], units, codes, scales);
        }
        let number = self.format.number();
        let across = inputs[0].spec().shape[1] / self.format.group();
        let first = units.start * (TILE_ROWS * across) as u64;
        let mut plain = vec![0; codes.len() * 8 / number.bits() / self.format.group()];
        self.encode(&inputs[0], first..first + plain.len() as u64, codes, &mut plain)?;
        packing::tile(&plain, across, scales);
        if number.bits() == 4 {
            packing::swap_nibbles(Isa::current(), codes);
        }
        Ok(())
    }
}

impl Groups {
    fn encode(
        &self,
        values: &Prepared,
        groups: Range<u64>,
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<()> {
        let source = &self.source;
        let format = match self.format {
            Grouped::Nvfp4(_) => Grouped::Nvfp4(self.siblings.global_scale()),
            Grouped::ComfyNvfp4(_) => Grouped::ComfyNvfp4(self.siblings.global_scale()),
            format => format,
        };
        let group = format.group();
        let values = read_units(values, groups.clone(), group)?;
        let isa = Isa::current();
        if let Some(columns) = &source.importance {
            let bits = format.number().bits();
            columns.for_each_run(
                groups.start * group as u64..groups.end * group as u64,
                |run, importance| {
                    let float = source.float;
                    let values = &values[run.start * float.size()..run.end * float.size()];
                    let codes = &mut codes[run.start * bits / 8..run.end * bits / 8];
                    let scales = &mut scales[run.start / group..run.end / group];
                    let losses = match importance {
                        Some(importance) => {
                            format.encode_by_importance(isa, float, values, importance, codes, scales)
                        }
                        None => format.encode_measured(isa, float, values, codes, scales).map(Losses::from),
                    };
                    source.diagnostics.measure(&source.name, losses.map_err(|why| source.refuse(why))?);
                    Ok(())
                },
            )?;
        } else if source.diagnostics.is_measuring() {
            let loss = format
                .encode_measured(isa, source.float, &values, codes, scales)
                .map_err(|why| source.refuse(why))?;
            source.diagnostics.measure(&source.name, loss.into());
        } else {
            format.encode(isa, source.float, &values, codes, scales).map_err(|why| source.refuse(why))?;
        }
        source.report(RuinCheck::grouped(isa, format, source.block(&values, codes), scales));
        Ok(())
    }
}

struct GlobalScale {
    siblings: Siblings,
    /// compressed-tensors stores the reciprocal of what ModelOpt does.
    is_divisor: bool,
}

impl Transform for GlobalScale {
    fn scans(&self) -> Vec<&Scan> {
        self.siblings.scans()
    }

    fn run(&self, _: &[Prepared], _: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let scale = self.siblings.global_scale();
        outputs[0].copy_from_slice(&if self.is_divisor { 1.0 / scale } else { scale }.to_le_bytes());
        Ok(())
    }
}
