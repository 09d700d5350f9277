//! Tensors whose bytes are lazy and addressed by range, and the transforms that compute them.
//!
//! A [`Tensor`] only describes its bytes. To read them, the executor first runs the scans that they
//! depend on, and returns a [`Prepared`].

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ckptforge_store::{Dtype, InputFile, StoredTensor};

use crate::blocks::{Units, block_bytes};
use crate::buffer::Buffer;
use crate::checksum::Checksum;
use crate::error::Result;
use crate::spec::Spec;

/// A tensor says where its bytes come from and holds none of them, so it is cheap to clone.
#[derive(Clone)]
pub struct Tensor {
    pub spec: Spec,
    /// The checksum that the bytes must have, if one is known. It is checked when the tensor is written.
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
    Slice {
        whole: Arc<Tensor>,
        offset: u64,
    },
    /// Other tensors end to end, each with the offset at which it starts.
    Joined(Arc<[(u64, Tensor)]>),
    Computed {
        computation: Arc<Computation>,
        output: u32,
    },
}

impl From<StoredTensor> for Tensor {
    fn from(StoredTensor { dtype, shape, file, offset }: StoredTensor) -> Tensor {
        Tensor::new(Spec::new(dtype, shape), Data::Stored { file, offset })
    }
}

impl Tensor {
    fn new(spec: Spec, data: Data) -> Tensor {
        Tensor { spec, checksum: None, data }
    }

    pub fn inline(spec: Spec, bytes: impl Into<Arc<[u8]>>) -> Tensor {
        Tensor::new(spec, Data::Inline(bytes.into()))
    }

    /// The bytes of `pieces`, end to end.
    pub fn joined(spec: Spec, pieces: impl IntoIterator<Item = Tensor>) -> Tensor {
        let mut end = 0;
        let placed = pieces.into_iter().map(|piece| {
            let start = end;
            end += piece.spec.bytes();
            (start, piece)
        });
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
            Data::Joined(pieces) => {
                let within = |(start, piece): &(u64, Tensor)| {
                    piece.bytes(range.start.saturating_sub(*start)..piece.spec.bytes().min(range.end - start))
                };
                return Tensor::joined(spec, overlapping(pieces, range.clone()).map(within));
            }
            _ => Data::Slice { whole: Arc::new(self.clone()), offset: range.start },
        };
        Tensor::new(spec, data)
    }

    /// The same bytes under another shape or type.
    pub fn viewed_as(self, spec: Spec) -> Tensor {
        Tensor { spec, ..self }
    }

    /// Whether the two tensors are equal. Planning must stay cheap, so this knows only of one output of
    /// one computation, of small stored tensors, and of what is computed from stored scalars. It returns `false` for all others.
    pub fn is_known_to_equal(&self, other: &Tensor) -> bool {
        if let Data::Computed { computation, output } = &self.data
            && let Data::Computed { computation: theirs, output: their_output } = &other.data
            && Arc::ptr_eq(computation, theirs)
        {
            return output == their_output && self.spec == other.spec;
        }
        const MOST_BYTES: u64 = 4096;
        fn is_stored(tensor: &Tensor) -> bool {
            match &tensor.data {
                Data::Slice { whole, .. } => is_stored(whole),
                Data::Computed { computation, .. } => {
                    let is_small = |input: &Prepared| input.spec().bytes() <= 4 && is_stored(&input.0);
                    computation.transform().scans().is_empty() && computation.inputs.iter().all(is_small)
                }
                data => matches!(data, Data::Stored { .. } | Data::Inline(_)),
            }
        }
        let read_if_cheap = |tensor: &Tensor| {
            let is_cheap = is_stored(tensor) && tensor.spec.bytes() <= MOST_BYTES;
            if is_cheap { Prepared(tensor.clone()).to_vec().ok() } else { None }
        };
        self.spec == other.spec
            && read_if_cheap(self).is_some_and(|bytes| Some(bytes) == read_if_cheap(other))
    }

    /// The tensors that `transform` computes from `inputs`. Each of `outputs` is a spec, and the bytes
    /// that one unit adds to that output.
    pub fn computed<const N: usize>(
        transform: impl Transform + 'static,
        inputs: impl IntoIterator<Item = Tensor>,
        units: Units,
        outputs: [(Spec, u64); N],
    ) -> [Tensor; N] {
        let size = |(spec, unit_bytes): &(Spec, u64)| OutputSize {
            unit_bytes: *unit_bytes,
            total_bytes: spec.bytes(),
        };
        let inputs = Inputs::new(inputs.into_iter().map(Prepared).collect());
        let computation: Arc<Computation> = Arc::new(Computation {
            block_factor: inputs
                .iter()
                .map(|input| input.0.block_factor())
                .fold(transform.block_factor(), u64::max),
            inputs,
            units,
            work: WithSizes { transform, sizes: outputs.each_ref().map(size) },
        });
        let mut output = 0;
        outputs.map(|(spec, _)| {
            output += 1;
            Tensor::new(spec, Data::Computed { computation: computation.clone(), output: output - 1 })
        })
    }

    /// The [`Transform::block_factor`] that reading this tensor calls for.
    pub(crate) fn block_factor(&self) -> u64 {
        match &self.data {
            Data::Stored { .. } | Data::Inline(_) => 1,
            Data::Slice { whole, .. } => whole.block_factor(),
            Data::Joined(pieces) => pieces.first().map_or(1, |(_, piece)| piece.block_factor()),
            Data::Computed { computation, .. } => computation.block_factor,
        }
    }

    fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.data {
            Data::Stored { file, offset: start } => file.read_at(start + offset, out)?,
            Data::Inline(bytes) => out.copy_from_slice(&bytes[offset as usize..][..out.len()]),
            Data::Slice { whole, offset: start } => whole.read_into(start + offset, out)?,
            Data::Computed { computation, output } => computation.read_into(*output as usize, offset, out)?,
            Data::Joined(pieces) => {
                let end = offset + out.len() as u64;
                for (start, piece) in overlapping(pieces, offset..end) {
                    let from = offset.max(*start);
                    let to = end.min(start + piece.spec.bytes());
                    piece.read_into(
                        from - start,
                        &mut out[(from - offset) as usize..(to - offset) as usize],
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// A tensor whose scans have all run, so that its bytes can be read.
///
/// ```compile_fail
/// fn first_byte(tensor: &ckptforge_engine::Tensor) {
///     tensor.read(0..1);
/// }
/// ```
#[derive(Clone)]
pub struct Prepared(pub(crate) Tensor);

impl Prepared {
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    pub fn tensor(&self) -> &Tensor {
        &self.0
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0.read_into(offset, out)
    }

    pub fn read(&self, bytes: Range<u64>) -> Result<Buffer> {
        let mut buffer = Buffer::new((bytes.end - bytes.start) as usize);
        self.read_into(bytes.start, &mut buffer)?;
        Ok(buffer)
    }

    /// Reads the elements at `range`. The dtype must have whole bytes.
    pub fn read_values(&self, range: Range<u64>) -> Result<Buffer> {
        let size = self.spec().dtype.bitsize() as u64 / 8;
        self.read(range.start * size..range.end * size)
    }

    /// Reads the whole tensor into memory, so the caller must know that it is small.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.spec().bytes() as usize];
        self.read_into(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// The pieces of a joined tensor that have bytes in `range`.
fn overlapping(pieces: &[(u64, Tensor)], range: Range<u64>) -> impl Iterator<Item = &(u64, Tensor)> {
    let first = pieces.partition_point(|(start, piece)| start + piece.spec.bytes() <= range.start);
    pieces[first..].iter().take_while(move |(start, _)| *start < range.end)
}

/// A codec over tensors, whose outputs have sizes known in advance.
///
/// Its work comes in independent units, such as rows. Any range of them may be asked for, from any
/// thread, any number of times.
pub trait Transform: Send + Sync {
    /// The passes over the data that must end before any unit can run.
    fn scans(&self) -> Vec<&Scan> {
        Vec::new()
    }

    /// The size of this transform's blocks, as a multiple of the usual size.
    fn block_factor(&self) -> u64 {
        1
    }

    /// Which of the input a unit reads. It only decides the order in which units run.
    fn access(&self) -> Access {
        Access::Any
    }

    /// The weight that the transform's messages name. A plan shares this text, and so does not hold it twice.
    fn weight_name(&self) -> Option<&Arc<str>> {
        None
    }

    /// Fills each of `outputs` with the bytes that `units` add to it.
    /// `inputs` are those that [`Tensor::computed`] was given, in the same order.
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()>;
}

/// Which of its input a [`Transform`] reads for a unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Any,
    /// There is one input, of which the units read equal shares in turn.
    InOrder,
    /// There is one input, a matrix, and the units are its values column by column.
    Transposed,
}

/// What a [`Scan`] does with its tensor.
pub trait Visit: Send + Sync {
    /// Gets whole values with their byte offset, in any order, and maybe more than once.
    fn visit(&self, offset: u64, bytes: &[u8]) -> Result<()>;
}

impl<F: Fn(u64, &[u8]) -> Result<()> + Send + Sync> Visit for F {
    fn visit(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self(offset, bytes)
    }
}

/// A read-only pass over one tensor, run just before the first transform that needs it.
pub struct Scan<V: ?Sized = dyn Visit> {
    pub(crate) input: Tensor,
    pub(crate) is_done: AtomicBool,
    pub visitor: V,
}

impl<V: Visit> Scan<V> {
    pub fn new(input: Tensor, visitor: V) -> Scan<V> {
        Scan { input, is_done: AtomicBool::new(false), visitor }
    }
}

/// A transform with its inputs and sizes. Its outputs share it, so it runs once for all of them.
/// A model may have one for each weight, so it is all one allocation.
pub(crate) struct Computation<W: ?Sized = dyn Work> {
    /// These count as prepared: a computation runs only for a [`Prepared`] output, and preparing an
    /// output prepares its inputs.
    pub inputs: Inputs,
    pub units: Units,
    /// The largest [`Transform::block_factor`] of the transform and of those that compute its inputs.
    pub block_factor: u64,
    work: W,
}

pub(crate) enum Inputs {
    One([Prepared; 1]),
    Other(Box<[Prepared]>),
}

impl Inputs {
    fn new(inputs: Vec<Prepared>) -> Inputs {
        inputs.try_into().map_or_else(|other: Vec<_>| Inputs::Other(other.into()), Inputs::One)
    }
}

impl Deref for Inputs {
    type Target = [Prepared];

    fn deref(&self) -> &[Prepared] {
        match self {
            Inputs::One(one) => one,
            Inputs::Other(other) => other,
        }
    }
}

/// A transform of any type, with the sizes of any number of outputs.
pub(crate) trait Work: Send + Sync {
    fn transform(&self) -> &dyn Transform;
    fn sizes(&self) -> &[OutputSize];
}

struct WithSizes<T, const N: usize> {
    transform: T,
    sizes: [OutputSize; N],
}

impl<T: Transform, const N: usize> Work for WithSizes<T, N> {
    fn transform(&self) -> &dyn Transform {
        &self.transform
    }

    fn sizes(&self) -> &[OutputSize] {
        &self.sizes
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OutputSize {
    /// The bytes that one unit adds. The last unit may add fewer.
    unit_bytes: u64,
    total_bytes: u64,
}

impl Computation {
    pub fn transform(&self) -> &dyn Transform {
        self.work.transform()
    }

    /// The bytes of `output` that `units` make.
    pub fn span(&self, output: usize, units: &Range<u64>) -> Range<u64> {
        let OutputSize { unit_bytes, total_bytes: total } = self.work.sizes()[output];
        (units.start * unit_bytes).min(total)..(units.end * unit_bytes).min(total)
    }

    pub fn run(&self, units: &Range<u64>) -> Result<Vec<Buffer>> {
        let spans = (0..self.work.sizes().len()).map(|output| self.span(output, units));
        let mut buffers: Vec<Buffer> =
            spans.map(|span| Buffer::new((span.end - span.start) as usize)).collect();
        self.transform().run(
            &self.inputs,
            units.clone(),
            &mut buffers.iter_mut().map(|buffer| &mut **buffer).collect::<Vec<_>>(),
        )?;
        Ok(buffers)
    }

    pub fn read_into(&self, output: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let unit_bytes = self.work.sizes()[output].unit_bytes;
        let end = offset + out.len() as u64;
        // A few bytes of scales can depend on much input, so even a small read is computed in blocks.
        let per_block = self.units.per_block(self.block_factor.max(4) * block_bytes());
        for units in chunks(offset / unit_bytes..end.div_ceil(unit_bytes), per_block) {
            let span = self.span(output, &units);
            let from = span.start.max(offset);
            let to = span.end.min(end);
            let wanted = &mut out[(from - offset) as usize..(to - offset) as usize];
            if self.work.sizes().len() == 1 && span == (from..to) {
                self.transform().run(&self.inputs, units, &mut [wanted])?;
            } else {
                wanted.copy_from_slice(
                    &self.run(&units)?[output][(from - span.start) as usize..][..wanted.len()],
                );
            }
        }
        Ok(())
    }
}

fn chunks(whole: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    whole.clone().step_by(size as usize).map(move |start| start..whole.end.min(start + size))
}
