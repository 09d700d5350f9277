//! Pickles, bare and in zip archives.

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

const STORAGE: &[u8] = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x0ctQ";
const MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

fn tensor(version: &str, offset_shape_strides: &[u8], more: &[u8]) -> Vec<u8> {
    let function = format!("ctorch._utils\n_rebuild_tensor_{version}\n(");
    [function.as_bytes(), STORAGE, offset_shape_strides, b"\x89}", more, b"tR"].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let plain = tensor("v2", b"K\x00K\x03K\x04\x86K\x04K\x01\x86", b"");
    let transposed = tensor("v2", b"K\x01(K\x02J\x03\x00\x00\x00t(K\x01\x8a\x01\x04t", b"");
    let bytes = tensor("v3", b"K\x00K\x08\x85K\x00\x85", b"ctorch\nfloat8_e4m3fn\n");
    let flat = [b"\x80\x02}(U\x01a", &plain[..], b"q\x01U\x01bh\x01U\x01c", &transposed, b"u."].concat();
    let nested = [
        b"\x80\x04}\x8c\x0astate_dict\x8c\x0bcollections\x8c\x0bOrderedDict\x93\x94)R(\x8c\x01p".as_slice(),
        b"ctorch._utils\n_rebuild_parameter\n",
        &plain,
        b"\x88}\x87RK\x07]",
        &bytes,
        b"aus\x8c\x04stepG12345678s.",
    ]
    .concat();
    let old = [MAGIC, b"M\xe9\x03.}.", &flat, b"]U\x010a.", &12u64.to_le_bytes(), &[0x3c; 48]].concat();
    vec![
        file("src/m.pickle", &flat),
        file("src/m.pickle", &nested),
        file("src/m.pth", bundle::zipped(&flat, false)),
        file("src/m.pth", bundle::zipped(&nested, true)),
        file("src/m.pth", old),
    ]
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::convert("src", &runs::recipe("kind = 'rename'")?)
}
