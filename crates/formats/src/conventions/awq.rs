//! AWQ's `gemm` layout. Every matrix is stored transposed, with eight of the weight's rows in each word.
//!
//! `qweight` is [in, out / 8], `qzeros` is [groups, out / 8], and `scales` is [groups, out].

use ckptforge_codec::integer::Storage;
use ckptforge_codec::packing::ColumnPacking;
use ckptforge_engine::Dtype::I32;
use ckptforge_engine::rearrange::transpose;
use ckptforge_engine::{Result, Shape, Tensor};
use serde_json::Value;

use super::gptq;
use crate::block::Block;
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::{Canonical, Integers};
use crate::layout::{Layout, Purpose};
use crate::repack;
use crate::scheme::{Element, Scheme};
use crate::weight::Quantized;

const NAME: &str = "awq";

static PACKED: Layout = Layout { convention: NAME, ..gptq::PACKED };

static LAYOUTS: [&Layout; 1] = [&PACKED];

const KEYS: &str = "bits w_bit group_size q_group_size zero_point version format checkpoint_format backend \
    do_fuse fuse_max_seq_len modules_to_fuse exllama_config sym meta pack_dtype method";

pub(crate) struct Awq;

impl Convention for Awq {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn applies(&self, clues: &Clues) -> bool {
        clues.block(NAME).is_some()
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        let object = &block.object;
        if !block.method().map_or(object.contains_key("w_bit"), |method| method == NAME) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(object, KEYS);
        for key in ["version", "format", "checkpoint_format"] {
            reading.allow_values(object, key, "gemm GEMM");
        }
        Some(reading)
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let stated =
            clues.block(NAME).and_then(|block| block.get("group_size").or(block.get("q_group_size")));
        let packing = ColumnPacking { is_interleaved: true, ..ColumnPacking::plain(4) };
        Ok(fit_transposed(weight, stated, packing).map_or(Fit::unread(gptq::MISFIT), |()| Fit::Yes))
    }
}

/// Fits a weight whose tensors have AWQ's shapes, and whose codes and zero points are packed so.
pub(super) fn fit_transposed(
    weight: &mut Quantized,
    group_size: Option<&Value>,
    packing: ColumnPacking,
) -> Option<()> {
    let (&[width, words], &[groups, rows]) = (&weight.shape[..], &weight.scales().spec.shape[..]) else {
        return None;
    };
    let zeros = &weight.piece(Purpose::ZeroPoints)?.spec;
    let has_order = weight.piece(Purpose::ColumnGroups).is_some();
    if words != rows.div_ceil(8) || zeros.shape != [groups, words] || zeros.dtype != I32 || has_order {
        return None;
    }
    let group = gptq::group_size(group_size, width, groups)?;
    weight.scheme = Scheme::new(
        Element::Integer { bits: 4, is_symmetric: false },
        gptq::granularity(group_size, group, width),
    );
    weight.shape = Shape::new([rows, width]);
    weight.unpack_by(move |_, weight| {
        let unpack = |stored: &Tensor| repack::unpack_columns(&transpose(stored), rows, packing);
        let zero_points = weight.piece(Purpose::ZeroPoints).map(unpack);
        let integers = Integers { bits: 4, zero_points, ..Integers::new(Storage::Signed, group) };
        Ok(Canonical::of_integers(
            &weight.shape,
            unpack(weight.codes()),
            transpose(weight.scales()),
            integers,
        ))
    });
    Some(())
}
