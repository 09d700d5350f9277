//! Fits a change to the shape of its weight, and settles its scale and its orientation.

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, RunDiagnostics, Spec, Tensor, limits};
use ckptforge_formats::decode::Output;

use crate::arithmetic::{Axis, Factor, Magnitude, Named, Product};
use crate::changes::{Kind, LowRank};
use crate::edit::{Edit, add_products};
use crate::error::Fault;
use crate::peft::Scaling;

/// What decides a change's edit, apart from its own tensors.
pub(crate) struct Fit<'a> {
    pub weight: &'a Spec,
    /// What PEFT's settings give the module, if the adapter has any.
    pub scaling: Option<Scaling>,
    pub strength: f64,
    /// Whether the weight's matrices are `[inputs, outputs]`, seen from the adapter.
    pub is_transposed: bool,
    /// Whether the adapter has a pair of matrices for each matrix of the weight, as for a stack of experts.
    pub is_stack: bool,
}

impl Fit<'_> {
    pub fn edit(&self, kind: &Kind) -> Result<Edit, Fault> {
        if self.weight.is_fp8() {
            return Err(Fault::Unscaled);
        }
        match kind {
            // A buffer such as a count of batches is saved with its module.
            Kind::Replace(named) if named.tensor.spec == *self.weight => {
                Ok(Edit::Replace(named.tensor.clone()))
            }
            _ if self.weight.float().is_none() => {
                Err(Fault::Undecodable(format!("they are {}", self.weight.dtype)))
            }
            _ if self.weight.values() == 0 => Err(Fault::Undecodable("they are empty".into())),
            Kind::Replace(named) => Ok(Edit::Replace(self.dense(named)?.tensor)),
            Kind::Add(named) => Ok(Edit::Add { difference: self.dense(named)?, scale: self.strength as f32 }),
            Kind::AddScaled { bias, rank, alpha } => {
                let scale = self.strength * self.factor(*rank, *alpha)?;
                Ok(Edit::Add { difference: self.dense(bias)?, scale: scale as f32 })
            }
            Kind::LowRank(low_rank) if self.is_stack => self.stack(low_rank),
            Kind::LowRank(low_rank) => self.matrix(low_rank),
        }
    }

    fn dense(&self, named: &Named) -> Result<Named, Fault> {
        if named.tensor.spec.float().is_none() {
            return Err(Fault::Dtype(named.tensor.spec.dtype.to_string()));
        }
        if named.shape() != self.weight.shape {
            return Err(self.mismatch([named]));
        }
        Ok(named.clone())
    }

    fn mismatch<'n>(&self, found: impl IntoIterator<Item = &'n Named>) -> Fault {
        Fault::shape(&self.weight.shape, found.into_iter().map(|named| &named.tensor.spec))
    }

    /// What the product is multiplied by at strength 1. With no alpha anywhere, alpha is the rank.
    fn factor(&self, rank: usize, alpha: Option<f64>) -> Result<f64, Fault> {
        let by_tensor = alpha.map(|alpha| alpha / rank as f64);
        match self.scaling {
            None => Ok(by_tensor.unwrap_or(1.0)),
            Some(stated) if stated.rank != rank => Err(Fault::Rank { stated: stated.rank, found: rank }),
            Some(stated) if by_tensor.is_some_and(|own| own as f32 != stated.factor as f32) => {
                Err(Fault::TwoAlphas)
            }
            Some(stated) => Ok(stated.factor),
        }
    }

    /// A Linear, an embedding, or a convolution, whose kernels count as part of its rows.
    fn matrix(&self, low_rank: &LowRank) -> Result<Edit, Fault> {
        let LowRank { up, mid, .. } = low_rank;
        let mismatch = || self.mismatch([up, &low_rank.down].into_iter().chain(mid));
        let down = match mid {
            Some(mid) => with_kernel(&low_rank.down, mid).ok_or_else(mismatch)?,
            None => low_rank.down.clone(),
        };
        let (
            [rows, columns, kernel @ ..],
            [outputs, rank, up_kernel @ ..],
            [down_rank, inputs, down_kernel @ ..],
        ) = (&self.weight.shape[..], up.shape(), down.shape())
        else {
            return Err(mismatch());
        };
        let is_point = |kernel: &[usize]| kernel.iter().all(|side| *side == 1);
        let width = columns * kernel.iter().product::<usize>();
        let sides_fit = if self.is_transposed {
            (inputs, outputs) == (rows, columns) && kernel.is_empty() && down_kernel.is_empty()
        } else {
            // Some trainers store the down matrix of a convolution flat, and some a Linear's as a 1x1 convolution.
            let is_flat = *inputs == width && is_point(down_kernel);
            outputs == rows && (is_flat || (inputs, down_kernel) == (columns, kernel))
        };
        if !sides_fit || rank != down_rank || *rank == 0 || !is_point(up_kernel) {
            return Err(mismatch());
        }
        check_size(width, *rank)?;

        let factor = self.factor(*rank, low_rank.alpha)?;
        let magnitude = self.magnitude(low_rank, width)?;
        let scale = if magnitude.is_some() { factor } else { factor * self.strength };
        let inputs = if self.is_transposed { *rows } else { width };
        let product =
            self.product(Factor::new(up, *outputs, *rank), Factor::new(&down, *rank, inputs), scale);
        Ok(match magnitude {
            Some(magnitude) => Edit::Dora(product.into(), magnitude),
            None => Edit::LowRank(vec![product]),
        })
    }

    fn product(&self, up: Factor, down: Factor, scale: f64) -> Product {
        let (left, right) =
            if self.is_transposed { (down.transposed(), up.transposed()) } else { (up, down) };
        Product { left, right, scale: scale as f32 }
    }

    fn magnitude(&self, low_rank: &LowRank, width: usize) -> Result<Option<Magnitude>, Fault> {
        let shape = &self.weight.shape;
        let by = |lengths: &Named, axis| Magnitude {
            lengths: lengths.clone(),
            axis,
            width,
            measures_original: false,
            epsilon: 0.0,
            strength: self.strength as f32,
        };
        // PEFT has a length for each output.
        if let Some(lengths) = &low_rank.magnitude {
            let (axis, count) =
                if self.is_transposed { (Axis::Columns(1), width) } else { (Axis::Rows, shape[0]) };
            if lengths.tensor.spec.values() != count as u64 {
                return Err(self.mismatch([lengths]));
            }
            return Ok(Some(by(lengths, axis)));
        }
        // kohya's shape tells the axis. The arithmetic is ComfyUI's, which measures rows before the merge.
        let Some(lengths) = &low_rank.dora_scale else { return Ok(None) };
        let count = lengths.tensor.spec.values() as usize;
        let magnitude = match lengths.shape() {
            _ if self.is_transposed => return Err(self.mismatch([lengths])),
            [rows, _, ..] if *rows == shape[0] && count == *rows => {
                Magnitude { measures_original: true, ..by(lengths, Axis::Rows) }
            }
            [1, columns, ..] if *columns == shape[1] && count == *columns => {
                by(lengths, Axis::Columns(width / count))
            }
            _ => return Err(self.mismatch([lengths])),
        };
        Ok(Some(Magnitude { epsilon: f32::EPSILON, ..magnitude }))
    }

    /// PEFT stores the down matrices of all experts one below the other, and interleaves the columns of their up matrices.
    fn stack(&self, low_rank: &LowRank) -> Result<Edit, Fault> {
        let LowRank { up, down, .. } = low_rank;
        let is_plain =
            low_rank.mid.is_none() && low_rank.magnitude.is_none() && low_rank.dora_scale.is_none();
        if !is_plain || !fits_stack(low_rank, &self.weight.shape, self.is_transposed) {
            return Err(self.mismatch([up, down]));
        }
        let experts = self.weight.shape[0];
        let rank = down.shape()[0] / experts;
        let inputs = down.shape()[1];
        check_size(self.weight.shape[2], rank)?;
        limits::EXPERTS.check(experts).map_err(|limit| Fault::Undecodable(limit.to_string()))?;
        let scale = self.strength * self.factor(rank, low_rank.alpha)?;
        let of_expert = |expert: usize| {
            let up = Factor {
                start: expert,
                row_step: rank * experts,
                column_step: experts,
                ..Factor::new(up, up.shape()[0], rank)
            };
            self.product(
                up,
                Factor { start: expert * rank * inputs, ..Factor::new(down, rank, inputs) },
                scale,
            )
        };
        Ok(Edit::LowRank((0..experts).map(of_expert).collect()))
    }
}

/// Whether `low_rank` has a pair of matrices for each matrix of a stack of this `shape`.
pub(crate) fn fits_stack(low_rank: &LowRank, shape: &[usize], is_transposed: bool) -> bool {
    let ([experts, rows, columns], [outputs, ranks], [down_ranks, inputs]) =
        (shape, low_rank.up.shape(), low_rank.down.shape())
    else {
        return false;
    };
    let sides = if is_transposed { (inputs, outputs) } else { (outputs, inputs) };
    sides == (rows, columns) && ranks == down_ranks && *ranks > 0 && ranks.is_multiple_of(*experts)
}

/// A row, and the whole right factor, are in memory at once.
fn check_size(width: usize, rank: usize) -> Result<(), Fault> {
    /// 1 GiB of F32, which is a rank of 4,096 on rows of 65,536 values.
    const FACTOR_VALUES: usize = 1 << 28;
    for side in [width, rank] {
        limits::ROW_VALUES.check(side).map_err(|limit| Fault::Undecodable(limit.to_string()))?;
    }
    if width * rank > FACTOR_VALUES {
        return Err(Fault::Undecodable(format!(
            "the rank times the length of a row is above {FACTOR_VALUES}"
        )));
    }
    Ok(())
}

/// The down convolution that equals a 1x1 `down` followed by `mid`. `None` if their shapes do not fit.
fn with_kernel(down: &Named, mid: &Named) -> Option<Named> {
    let ([rank, inputs, point @ ..], [mid_outputs, mid_inputs, kernel @ ..]) = (down.shape(), mid.shape())
    else {
        return None;
    };
    let area: usize = kernel.iter().product();
    let fits = rank == mid_outputs && rank == mid_inputs && point.iter().all(|side| *side == 1);
    let width = inputs.checked_mul(area).filter(|width| fits && *rank > 0 && *width > 0)?;
    check_size(width, *rank).ok()?;
    let of_output = |output: usize| Product {
        left: Factor::new(down, *rank, *inputs).transposed(),
        right: Factor { start: output * rank * area, ..Factor::new(mid, *rank, area) },
        scale: 1.0,
    };
    let products: Vec<Product> = (0..*rank).map(of_output).collect();
    let zero_row = Tensor::inline(Spec::new(Dtype::BF16, [width]), vec![0; 2 * width]);
    let zeros =
        Tensor::joined(Spec::new(Dtype::BF16, [&[*rank, *inputs], kernel].concat()), vec![zero_row; *rank]);
    let output = Output { name: mid.name.clone(), float: Float::F32, diagnostics: RunDiagnostics::default() };
    Some(Named { name: down.name.clone(), tensor: add_products(&zeros, &products, &output) })
}
