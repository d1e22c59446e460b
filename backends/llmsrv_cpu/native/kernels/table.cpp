// Compiled once per instruction set; the build names the set's header and this table.
#include "attention.h"
#include "compressed.h"
#include "indexer.h"
#include "integer_attention.h"
#include "kv_codec.h"
#include "lattice_codes.h"
#include "matrix_row.h"
#include "quantized_matmul.h"
#include "recurrence.h"
#include "rowwise.h"

namespace llmsrv {

extern const Kernels LLMSRV_TABLE = {
    .name = LLMSRV_ISA,
    .tile_tokens = kQuantTileTokens,
    .float_matmul = float_matmul,
    .bf16_matmul = nullptr,
    .unpacked_matmul = unpacked_matmul,
    .packed_matmul = packed_matmul,
    .quantize_groups = quantize_groups,
    .widen_lattice = widen_lattice,
    .stream_lattice = stream_lattice,
    .matrix_row = matrix_row,
    .quantize = quantize,
    .rms_norm = rms_norm,
    .centre = centre,
    .add = add,
    .multiply = multiply,
    .cap = cap,
    .activate = activate,
    .rotate = rotate,
    .hadamard = hadamard,
    .encode_kv = encode_kv,
    .decode_kv = decode_kv,
    .attend = attend,
    .widen_tile = widen_tile,
    .attend_in_integers = attend_in_integers,
    .merge = merge,
    .score_blocks = score_blocks,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .mamba_step = mamba_step,
    .score_entries = score_entries,
    .attend_entries = attend_entries,
    .pool_token = pool_token,
    .add_scaled = add_scaled,
    .skip_at_most = skip_at_most,
    .log_sum_exp = log_sum_exp,
};

}  // namespace llmsrv
