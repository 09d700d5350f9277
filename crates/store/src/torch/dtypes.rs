//! PyTorch's names for the dtypes that safetensors has.

use safetensors::Dtype;

/// The dtype of a global such as `torch.float16`, or of a storage class such as `torch.cuda.HalfStorage`.
pub(crate) fn dtype(global: &str) -> Option<Dtype> {
    Some(match global.strip_prefix("torch.")?.rsplit('.').next()? {
        "bfloat16" | "BFloat16Storage" => Dtype::BF16,
        "float16" | "HalfStorage" => Dtype::F16,
        "float32" | "FloatStorage" => Dtype::F32,
        "float64" | "DoubleStorage" => Dtype::F64,
        "complex64" | "ComplexFloatStorage" => Dtype::C64,
        "bool" | "BoolStorage" => Dtype::BOOL,
        "uint8" | "ByteStorage" | "UntypedStorage" => Dtype::U8,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        "int8" | "CharStorage" => Dtype::I8,
        "int16" | "ShortStorage" => Dtype::I16,
        "int32" | "IntStorage" => Dtype::I32,
        "int64" | "LongStorage" => Dtype::I64,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e5m2" => Dtype::F8_E5M2,
        "float8_e4m3fnuz" => Dtype::F8_E4M3FNUZ,
        "float8_e5m2fnuz" => Dtype::F8_E5M2FNUZ,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        "float4_e2m1fn_x2" => Dtype::F4,
        _ => return None,
    })
}
