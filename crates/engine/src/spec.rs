//! What a tensor is, apart from its bytes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ckptforge_codec::Float;
use ckptforge_store::Dtype;

/// How many specs a thread remembers. A model of very many tensors repeats a few specs, layer after layer.
const RECENT_SPECS: usize = 32;

thread_local! {
    static RECENT: RefCell<VecDeque<Spec>> = const { RefCell::new(VecDeque::new()) };
}

/// A tensor's type and shape. Equal specs mostly share their memory, so one costs a pointer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec(Arc<SpecFields>);

/// What a [`Spec`] dereferences to. Changing one spec changes no other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecFields {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Deref for Spec {
    type Target = SpecFields;

    fn deref(&self) -> &SpecFields {
        &self.0
    }
}

impl DerefMut for Spec {
    fn deref_mut(&mut self) -> &mut SpecFields {
        Arc::make_mut(&mut self.0)
    }
}

impl Spec {
    pub fn new(dtype: Dtype, shape: impl AsRef<[usize]>) -> Spec {
        Spec::shared(dtype, shape.as_ref())
    }

    fn shared(dtype: Dtype, shape: &[usize]) -> Spec {
        RECENT.with_borrow_mut(|recent| {
            if let Some(spec) = recent.iter().find(|spec| spec.dtype == dtype && spec.shape == shape) {
                return spec.clone();
            }
            let spec = Spec(Arc::new(SpecFields { dtype, shape: shape.into() }));
            recent.truncate(RECENT_SPECS - 1);
            recent.push_front(spec.clone());
            spec
        })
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

    /// The dtype as a [`Float`], if it is BF16, F16 or F32.
    pub fn float(&self) -> Option<Float> {
        Float::ALL.into_iter().find(|float| dtype_of(*float) == self.dtype)
    }
}

impl std::fmt::Display for Spec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape)
    }
}

/// A shape without a type. It shares its memory as a [`Spec`] does.
#[derive(Clone, PartialEq, Eq)]
pub struct Shape(Spec);

impl Shape {
    pub fn new(sizes: impl AsRef<[usize]>) -> Shape {
        Shape(Spec::new(Dtype::U8, sizes))
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0.shape
    }
}

pub fn dtype_of(float: Float) -> Dtype {
    match float {
        Float::Bf16 => Dtype::BF16,
        Float::F16 => Dtype::F16,
        Float::F32 => Dtype::F32,
    }
}
