//! A tensor whose bytes are lazy, and addressed by range.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::Float;
use ckptforge_store::{Dtype, InputFile, StoredTensor};

use crate::buffer::Buffer;
use crate::error::Result;
use crate::manifest::Checksum;
use crate::transform::{Computation, Transform, Units};

/// A tensor's type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Spec {
    pub fn new(dtype: Dtype, shape: impl Into<Vec<usize>>) -> Spec {
        Spec { dtype, shape: shape.into() }
    }

    pub fn values(&self) -> u64 {
        self.shape.iter().fold(1, |values, size| values.saturating_mul(*size as u64))
    }

    pub fn bytes(&self) -> u64 {
        self.values().saturating_mul(self.dtype.bitsize() as u64) / 8
    }

    pub fn is_fp8(&self) -> bool {
        [Dtype::F8_E4M3, Dtype::F8_E5M2, Dtype::F8_E4M3FNUZ, Dtype::F8_E5M2FNUZ].contains(&self.dtype)
    }

    /// The type, if it is one that weights are computed in.
    pub fn float(&self) -> Option<Float> {
        Float::ALL.into_iter().find(|float| dtype_of(*float) == self.dtype)
    }
}

impl std::fmt::Display for Spec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape)
    }
}

/// Cheap to clone: it says where the bytes come from, and holds none of them.
#[derive(Clone)]
pub struct Tensor {
    pub spec: Spec,
    /// What the bytes must sum to, where that is known. Checked when the tensor is written.
    pub checksum: Option<Checksum>,
    pub(crate) data: Data,
}

#[derive(Clone)]
pub(crate) enum Data {
    Stored {
        file: Arc<InputFile>,
        offset: u64,
    },
    Inline(Arc<[u8]>),
    /// A run of another tensor's bytes.
    Part {
        whole: Arc<Tensor>,
        offset: u64,
    },
    /// Other tensors end to end, each with the offset at which it starts.
    Joined(Arc<[(u64, Tensor)]>),
    Computed {
        computation: Arc<Computation>,
        output: usize,
    },
}

impl From<StoredTensor> for Tensor {
    fn from(StoredTensor { dtype, shape, file, offset }: StoredTensor) -> Tensor {
        Tensor::new(Spec { dtype, shape }, Data::Stored { file, offset })
    }
}

impl Tensor {
    fn new(spec: Spec, data: Data) -> Tensor {
        Tensor { spec, checksum: None, data }
    }

    pub fn inline(spec: Spec, bytes: impl Into<Arc<[u8]>>) -> Tensor {
        Tensor::new(spec, Data::Inline(bytes.into()))
    }

    /// The bytes of `parts`, end to end.
    pub fn joined(spec: Spec, parts: impl IntoIterator<Item = Tensor>) -> Tensor {
        let placed = parts
            .into_iter()
            .scan(0, |end, part| Some((std::mem::replace(end, *end + part.spec.bytes()), part)));
        Tensor::new(spec, Data::Joined(placed.collect()))
    }

    /// A run of this tensor's bytes, as a tensor.
    pub fn bytes(&self, range: Range<u64>) -> Tensor {
        let spec = Spec::new(Dtype::U8, [(range.end - range.start) as usize]);
        let data = match &self.data {
            _ if range == (0..self.spec.bytes()) => self.data.clone(),
            Data::Stored { file, offset } => {
                Data::Stored { file: file.clone(), offset: offset + range.start }
            }
            Data::Joined(parts) => {
                let within = |(start, part): &(u64, Tensor)| {
                    part.bytes(range.start.saturating_sub(*start)..part.spec.bytes().min(range.end - start))
                };
                return Tensor::joined(spec, overlapping(parts, range.clone()).map(within));
            }
            _ => Data::Part { whole: Arc::new(self.clone()), offset: range.start },
        };
        Tensor::new(spec, data)
    }

    /// The same bytes under another shape or type.
    pub fn viewed_as(self, spec: Spec) -> Tensor {
        Tensor { spec, ..self }
    }

    /// Whether the two are the same, as far as a glance at a few stored bytes can tell.
    pub fn is_known_to_equal(&self, other: &Tensor) -> bool {
        fn is_at_hand(tensor: &Tensor) -> bool {
            match &tensor.data {
                Data::Part { whole, .. } => is_at_hand(whole),
                data => matches!(data, Data::Stored { .. } | Data::Inline(_)),
            }
        }
        let glance = |tensor: &Tensor| {
            (is_at_hand(tensor) && tensor.spec.bytes() <= 4096).then(|| tensor.to_vec().ok()).flatten()
        };
        self.spec == other.spec && glance(self).is_some_and(|bytes| Some(bytes) == glance(other))
    }

    /// The outputs of `transform`, each with the bytes that one unit adds to it.
    pub fn computed<const N: usize>(
        transform: impl Transform + 'static,
        units: Units,
        outputs: [(Spec, u64); N],
    ) -> [Tensor; N] {
        let sizes = outputs.iter().map(|(spec, unit_bytes)| (*unit_bytes, spec.bytes())).collect();
        let computation = Arc::new(Computation { transform: Box::new(transform), units, sizes });
        let mut output = 0;
        outputs.map(|(spec, _)| {
            output += 1;
            Tensor::new(spec, Data::Computed { computation: computation.clone(), output: output - 1 })
        })
    }

    /// Fills `out` with the bytes from `offset` on. The executor must have prepared the tensor.
    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.data {
            Data::Stored { file, offset: start } => file.read_at(start + offset, out)?,
            Data::Inline(bytes) => out.copy_from_slice(&bytes[offset as usize..][..out.len()]),
            Data::Part { whole, offset: start } => whole.read_into(start + offset, out)?,
            Data::Computed { computation, output } => computation.read_into(*output, offset, out)?,
            Data::Joined(parts) => {
                let end = offset + out.len() as u64;
                for (start, part) in overlapping(parts, offset..end) {
                    let (from, to) = (offset.max(*start), end.min(start + part.spec.bytes()));
                    part.read_into(from - start, &mut out[(from - offset) as usize..(to - offset) as usize])?;
                }
            }
        }
        Ok(())
    }

    pub fn read(&self, bytes: Range<u64>) -> Result<Buffer> {
        let mut buffer = Buffer::new((bytes.end - bytes.start) as usize);
        self.read_into(bytes.start, &mut buffer)?;
        Ok(buffer)
    }

    /// The whole tensor, which had better be small.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.spec.bytes() as usize];
        self.read_into(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// The parts of a joined tensor that have bytes in `range`.
fn overlapping(parts: &[(u64, Tensor)], range: Range<u64>) -> impl Iterator<Item = &(u64, Tensor)> {
    let first = parts.partition_point(|(start, part)| start + part.spec.bytes() <= range.start);
    parts[first..].iter().take_while(move |(start, _)| *start < range.end)
}

pub fn dtype_of(float: Float) -> Dtype {
    match float {
        Float::Bf16 => Dtype::BF16,
        Float::F16 => Dtype::F16,
        Float::F32 => Dtype::F32,
    }
}
