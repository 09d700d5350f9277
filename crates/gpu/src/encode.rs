//! Launches `kernels/encode_scaled.cuh` and `kernels/encode_grouped.cuh`.

use ckptforge_codec::grouped::{Grouped, Nf3Rule, PowerRule, Unencodable};
use ckptforge_codec::scaled::Rule;
use ckptforge_codec::{NotFinite, Number};
use ckptforge_engine::Result;

use crate::error::GpuError;
use crate::lane::{Buffer, Grid, Lane, RUN, pointer, value};
use crate::types::{Floats, Tiles, float_id, number_id};

/// The bytes that an encoder writes.
pub(crate) struct Encoded {
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
}

/// The result of an encoder that ran. It may still have refused the values.
pub(crate) type Encoding = Result<Encoded, Unencodable>;

/// The bit that a kernel sets in its `refusals` when it meets NaN or infinity.
const NOT_FINITE: u32 = 1;

impl Lane {
    /// Encodes to E4M3, with one F32 scale for each tile. `values` must be whole matrices.
    pub fn encode_scaled(&mut self, values: Floats, rule: Rule, tiles: Tiles) -> Result<Encoding> {
        let rule: u32 = match rule {
            Rule::Quanto(Number::E4m3) => 0,
            Rule::Quanto(_) | Rule::CompressedTensorsInt8 | Rule::ComfyInt8 => {
                return Err(GpuError::Unsuitable("eight-bit codes other than E4M3").into());
            }
            Rule::CompressedTensors => 1,
            Rule::Transformers => 2,
            Rule::PowerOfTwo => 3,
            Rule::Comfy => 4,
        };
        let input = values.buffer;
        let float = float_id(values.float);
        let count = values.count();
        let tile_count = tiles.around(&(0..count)).end;
        let tile_bytes = 4 * tile_count as usize;
        let amax = self.zeros(tile_bytes)?;
        let scales = self.scratch(tile_bytes)?;
        let factors = self.scratch(tile_bytes)?;
        let codes = self.scratch(count as usize)?;
        let refusals = self.zeros(4)?;
        let finding = [pointer(input), value(float), value(tiles), value(count), pointer(amax)];
        let choosing = [
            pointer(amax),
            value(float),
            value(rule),
            value(tile_count),
            pointer(scales),
            pointer(factors),
            pointer(refusals),
        ];
        let encoding = [
            pointer(input),
            value(float),
            value(rule),
            value(tiles),
            value(count),
            pointer(factors),
            pointer(codes),
        ];
        // SAFETY: the input and the codes hold `count` values, and the others a word for each tile.
        unsafe {
            self.launch(c"tile_largest", Grid::covering(count, 2 * RUN), finding)?;
            self.launch(c"tile_scales", Grid::covering(tile_count, 1), choosing)?;
            self.launch(c"encode_scaled", Grid::covering(count, RUN), encoding)?;
        }
        self.collect(codes, scales, refusals)
    }

    /// Encodes to a format with one-byte scales. `values` must be whole groups.
    pub fn encode_grouped(&mut self, values: Floats, format: Grouped) -> Result<Encoding> {
        let count = values.count() as usize;
        let number = format.number();
        assert!(count.is_multiple_of(format.group()));
        let codes = self.scratch(count / 8 * number.bits())?;
        let scales = self.scratch(count / format.group())?;
        let refusals = self.zeros(4)?;
        let (kernel, settings) = match format {
            Grouped::Mxfp8(rule) | Grouped::Mxfp4(rule) => {
                let carry: u32 = match rule {
                    PowerRule::Ceil => !number.max().to_bits() & 0x7f_ffff,
                    PowerRule::CompressedTensors => 1 << 21,
                    PowerRule::Floor => 0,
                };
                (c"encode_mx", vec![value(number_id(number)), value(carry)])
            }
            Grouped::Nvfp4(global) => (c"encode_nvfp4", vec![value(global)]),
            Grouped::ComfyNvfp4(_) => return Err(GpuError::Unsuitable("NVFP4 by ComfyUI's formula").into()),
            Grouped::Nf3(rule) => (c"encode_nf3_groups", vec![value(u32::from(rule == Nf3Rule::Weighted))]),
        };
        let mut arguments = vec![pointer(values.buffer), value(float_id(values.float)), value(count as u64)];
        arguments.extend(settings.into_iter().chain([codes, scales, refusals].map(pointer)));
        // SAFETY: the input and the codes hold `count` values, and the scales a byte for each group.
        unsafe { self.launch(kernel, Grid::covering(count as u64, RUN), arguments) }?;
        self.collect(codes, scales, refusals)
    }

    fn collect(&mut self, codes: Buffer, scales: Buffer, refusals: Buffer) -> Result<Encoding> {
        Ok(match self.download::<u32>(refusals)?[0] {
            0 => Ok(Encoded { codes: self.download(codes)?, scales: self.download(scales)? }),
            refusals if refusals & NOT_FINITE != 0 => Err(NotFinite.into()),
            _ => Err(Unencodable::TooLarge),
        })
    }
}
