//! A change that has been fitted to its weight, and the lazy tensor that it makes of that weight.

use ckptforge_codec::Float;
use ckptforge_engine::{Spec, Tensor};
use ckptforge_formats::decode::Output;

use crate::arithmetic::{Magnitude, Named, Product, add_dense};

#[derive(Clone)]
pub(crate) enum Edit {
    Replace(Tensor),
    Add {
        difference: Named,
        scale: f32,
    },
    /// One product for a matrix or a convolution, or one for each expert of a stack.
    LowRank(Vec<Product>),
    Dora(Box<Product>, Magnitude),
}

impl Edit {
    pub fn replacement(&self) -> Option<&Tensor> {
        if let Edit::Replace(tensor) = self { Some(tensor) } else { None }
    }

    /// What the summary says of a weight with this edit.
    pub fn description(&self) -> &'static str {
        match self {
            Edit::Replace(_) => "replaced by the adapter's copy",
            Edit::Add { .. } => "difference added",
            Edit::LowRank(_) => "LoRA merged",
            Edit::Dora(..) => "DoRA merged",
        }
    }

    pub fn apply(&self, weight: &Tensor, output: &Output) -> Tensor {
        match self {
            Edit::Replace(tensor) => converted(tensor, output),
            Edit::Add { difference, scale } => add_dense(weight, difference, *scale, output),
            Edit::LowRank(products) => add_products(weight, products, output),
            Edit::Dora(product, magnitude) => {
                let merged = product.added_to(weight, &in_f32(output));
                magnitude.apply(weight, merged, output)
            }
        }
    }
}

/// `tensor` in the type of `output`, if it holds floats.
pub(crate) fn converted(tensor: &Tensor, output: &Output) -> Tensor {
    match tensor.spec.float() {
        Some(float) if float != output.float => output.cast(tensor),
        _ => tensor.clone(),
    }
}

pub(crate) fn in_f32(output: &Output) -> Output {
    Output { float: Float::F32, ..output.clone() }
}

/// Adds each of `products` to an equal share of `weight`.
pub(crate) fn add_products(weight: &Tensor, products: &[Product], output: &Output) -> Tensor {
    if let [product] = products {
        return product.added_to(weight, output);
    }
    let share = Spec::new(weight.spec.dtype, [(weight.spec.values() / products.len() as u64) as usize]);
    let bytes = share.bytes();
    let add = |(index, product): (u64, &Product)| {
        product.added_to(&weight.bytes(index * bytes..(index + 1) * bytes).viewed_as(share.clone()), output)
    };
    let spec = Spec::new(ckptforge_engine::dtype_of(output.float), weight.spec.shape.clone());
    Tensor::joined(spec, (0..).zip(products).map(add))
}
