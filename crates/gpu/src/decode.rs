//! Launches `kernels/decode.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Prepared, Result};

use crate::error::GpuError;
use crate::lane::{Buffer, Grid, Lane, RUN, pointer, value};
use crate::types::{Floats, Tiles, float_id, number_id, scale_id};

/// A quantised weight as it is stored.
#[derive(Clone)]
pub struct Coded {
    pub number: Number,
    pub codes: Prepared,
    pub scales: Prepared,
    /// One I8 for each scale, which is subtracted from its codes.
    pub zero_points: Option<Prepared>,
    pub tiles: Tiles,
    pub global: Global,
}

/// A global scale, which multiplies or divides every other scale of the tensor.
#[derive(Clone, Copy, Debug)]
pub enum Global {
    Times(f32),
    Over(f32),
}

/// Mirrors `Scaling` in `kernels/decode.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scaling {
    tiles: Tiles,
    first_value: u64,
    first_scale: u64,
    number: u32,
    scale_type: u32,
    global: f32,
    global_divides: u32,
}

impl Lane {
    /// Decodes the range `values`, which must start at a multiple of eight. With `with_ceilings`, it also
    /// returns the ceiling of each value.
    pub fn decode(
        &mut self,
        coded: &Coded,
        values: &Range<u64>,
        float: Float,
        with_ceilings: bool,
    ) -> Result<(Floats, Option<Buffer>)> {
        let count = values.end - values.start;
        let bits = coded.number.bits() as u64;
        let tiles = coded.tiles.around(values);
        let scale_bytes = coded.scales.spec().dtype.bitsize() as u64 / 8;
        let lacks_zero_points =
            coded.zero_points.as_ref().is_some_and(|points| tiles.end > points.spec().bytes());
        if scale_bytes == 0 || tiles.end > coded.scales.spec().values() || lacks_zero_points {
            return Err(GpuError::Unsuitable("scales that do not cover their codes").into());
        }
        let codes = self.read(&coded.codes, values.start * bits / 8, (count.div_ceil(8) * bits) as usize)?;
        let scales_len = ((tiles.end - tiles.start) * scale_bytes) as usize;
        let scales = self.read(&coded.scales, tiles.start * scale_bytes, scales_len)?;
        let tile_count = (tiles.end - tiles.start) as usize;
        let zero_points = coded
            .zero_points
            .as_ref()
            .map(|points| self.read(points, tiles.start, tile_count))
            .transpose()?;
        let out = self.scratch(count as usize * float.size())?;
        let ceilings = with_ceilings.then(|| self.scratch(count as usize * 4)).transpose()?;
        let (global, global_divides) = match coded.global {
            Global::Times(global) => (global, 0),
            Global::Over(global) => (global, 1),
        };
        let scaling = Scaling {
            tiles: coded.tiles,
            first_value: values.start,
            first_scale: tiles.start,
            number: number_id(coded.number),
            scale_type: scale_id(coded.scales.spec()),
            global,
            global_divides,
        };
        let arguments = [
            pointer(codes),
            pointer(scales),
            pointer(zero_points),
            value(scaling),
            value(count),
            pointer(out),
            value(float_id(float)),
            pointer(ceilings),
            value(coded.number.max()),
        ];
        // SAFETY: the codes and the outputs hold `count` values, and the scales and zero points every tile of those.
        unsafe { self.launch(c"decode_scaled", Grid::covering(count, RUN), arguments) }?;
        Ok((Floats { float, buffer: out }, ceilings))
    }
}
