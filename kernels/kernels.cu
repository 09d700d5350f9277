// Every kernel, as one module. After a change, run kernels/ptx and commit the .ptx files.
//
// Buffers are aligned to 256 bytes and padded to 128, with zeros after an input, so threads move
// whole runs of values even at the end. The numbers of the enums, the lengths of the runs and the
// layouts of the structs are shared with crates/gpu.

#include "common.cuh"
#include "numbers.cuh"
#include "runs.cuh"
#include "tiles.cuh"

#include "compare.cuh"
#include "decode.cuh"
#include "df11_decode.cuh"
#include "df11_encode.cuh"
#include "encode_grouped.cuh"
#include "encode_scaled.cuh"
