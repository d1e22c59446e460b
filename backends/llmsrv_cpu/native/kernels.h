// The arithmetic, as one table of functions per instruction set. Nothing here allocates or knows about threads.
#pragma once

#include "kv_layout.h"
#include "layout.h"
#include "leads.h"

namespace llmsrv {

constexpr int kMatmulTokens = 96;  // the most in one call: a multiple of every tile, and their inputs stay in L2
constexpr int kAttendRows = 6;
constexpr int kTilePages = 16;  // attention works in tiles fixed by position, which is what makes it exact
constexpr int kTileTokens = kTilePages * kPageTokens;

// Where a strip's results will go, or what will be added to them: a row of kStripRows floats for each token.
struct StripRows {
  const float* first = nullptr;
  int pitch = 0;
};

struct MatmulInput {
  const float* floats;  // rows `stride` apart, for float weights
  int stride;
  const QuantBlock* blocks;  // from the start of a tile, for quantized weights
  int tokens;
  const Leads* leads = kAllLeads;      // of the prefetching, unless the tokens are many
  const QuantGroup* groups = nullptr;  // for K-quants: one for each token, and then the next columns' `group_stride` on
  int group_stride = 0;
  StripRows wanted_next[2]{};  // prefetched meanwhile, if the tokens are many
};

// Unnormalized attention of one query: value_size weighted sums padded to whole vectors, then the greatest score
// and the sum of weights. A greatest score of -inf means that no position is in it yet.
constexpr int partial_floats(int value_size) { return round_up(value_size, kLanes) + kLanes; }

constexpr int kMostIntegerSize = 512;  // of heads whose attention can be done in integers

// Up to kAttendRows queries of one KV head against one tile.
struct AttendTile {
  KvType key_type, value_type;
  int head_size, value_size;
  int row_stride;  // in bytes, from one token's value to the next
  bool is_latent;  // keys are not transposed, but lie in the rows that end with the values
  int rows;
  float cap;                                  // of the scores, or 0
  const float* queries;                       // [rows][head_size], already scaled
  int first[kAttendRows], last[kAttendRows];  // row r sees [first, last) of the tile; both never fall with r
  const float* bias[kAttendRows];             // or null; bias[r][t - own[r]] is added to the score of place t
  int own[kAttendRows];                       // where the row's own token is, which may be outside the tile
  int bias_radius;                            // a greater distance counts as this one
  const uint8_t* keys[kTilePages];
  const uint8_t* values[kTilePages];
  const uint8_t* next_keys[kTilePages];  // of the tile that follows; only prefetched
};

// One token's queries in an indexer, and the keys of some blocks.
struct IndexedBlocks {
  KvType type;
  int size;  // a multiple of 16
  int heads, count;
  const float* queries;        // [heads][size]
  const uint8_t* const* keys;  // a row for each block
};

constexpr int kStateColumns = 32;  // a recurrent head's state is kept in blocks of [key size][kStateColumns]

// One token, for one block of the state.
struct DeltaToken {
  const float *query, *key, *value;
  float decay, share;
  float* out;
};

// One token, for some columns of a Mamba-2 head. Their state is [column][state size].
struct MambaToken {
  const float *x, *b, *c;
  float step, decay, skip;
  float* out;
};

constexpr int kTileEntries = 96;

// Up to kTileEntries entries, as rows of floats. Their size is a multiple of 16.
struct EntryTile {
  const float* entries;
  int stride, count, size;
};

struct PooledToken {
  const float *x, *gates, *bias;
};

// For each column: the greatest gate so far, and the sums of the weights and the weighted inputs, relative to that.
struct RunningSoftmax {
  float *greatest, *total, *sum;
};

// Unless a function says otherwise, `count` is a multiple of 32.
struct Kernels {
  const char* name;
  int tile_tokens;

  // These kernels, with the few that another table has in their places.
  [[nodiscard]] Kernels with(const char* own_name, const Kernels& some) const;

  // out is [kMatmulTokens][kStripRows]. `next` is the strip that the caller expects to want after this one.
  void matmul(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out) const;

  // It chooses among these. bf16_matmul may be null. unpacked_matmul says how many of the first tokens it took.
  void (*float_matmul)(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out);
  void (*bf16_matmul)(const Matrix& matrix, int strip, const MatmulInput& input, float* out);
  int (*unpacked_matmul)(const Matrix& matrix, int strip, const MatmulInput& input, float* out);
  void (*packed_matmul)(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out);

  void (*quantize_groups)(const float* x, int count, QuantGroup* out, int stride);  // whole groups
  void (*widen_lattice)(const Matrix& matrix, int strip, uint8_t* widened);
  void (*stream_lattice)(const Matrix& matrix, int strip, const QuantBlock* x, float* out);  // widens and multiplies
  void (*matrix_row)(const Matrix& matrix, int row, float* out);
  void (*quantize)(const float* x, int count, QuantBlock* out);  // out steps by tile_tokens

  void (*rms_norm)(const float* x, const float* weight, int width, float epsilon, float* out);  // zero-padded
  void (*centre)(const float* x, int width, float* out);                                        // likewise
  void (*add)(const float* a, const float* b, int count, float* out);
  void (*multiply)(const float* a, const float* b, int count, float* out);
  void (*cap)(float limit, int count, float* x);
  void (*activate)(Activation function, const float* gate, const float* up, int count, float* out);  // up may be null
  void (*rotate)(const float* cos, const float* sin, int pairs, float* head);                        // any count

  // `group` is the size of the Hadamard rotation, or 1 for none. Sizes are any that the type and the group admit.
  void (*hadamard)(int group, int count, float* x);
  void (*encode_kv)(KvType type, int group, const float* x, int size, uint8_t* row);
  void (*decode_kv)(KvType type, int group, const uint8_t* row, int size, float* x);
  void (*attend)(const AttendTile& tile, float* partials);
  // In these two, `room` is for a tile's keys and values as floats. The first turns some pages of the tile into F32,
  // which changes no result. The second takes any number of rows that all see a whole tile of F16, with no bias.
  void (*widen_tile)(int first_page, int end_page, float* room, AttendTile& tile);
  void (*attend_in_integers)(const AttendTile& tile, float* room, float* partials);
  void (*merge)(const float* partial, int value_size, float* running);

  void (*score_blocks)(const IndexedBlocks& blocks, float* scores);  // the sum over the heads of relu(query . key)

  void (*convolve)(const float* const* inputs, const float* const* weights, int taps, int count,
                   float* out);  // and SiLU
  void (*delta_rule)(const DeltaToken& token, int key_size, float* state);
  void (*mamba_step)(const MambaToken& token, int columns, int state_size, float* state);  // an even number of columns

  // In the first two, `queries` is [size][16 heads]. In the others, `count` is a multiple of 16.
  void (*score_entries)(const EntryTile& tile, const float* queries, const float* weights, float* scores);  // adds
  void (*attend_entries)(const EntryTile& tile, const float* queries, float* partials);
  void (*pool_token)(const PooledToken& token, int count, const RunningSoftmax& running);
  void (*add_scaled)(const float* x, float factor, int count, float* out);

  int (*skip_at_most)(const float* x, int from, int count, float bound);  // to the next vector with a greater value
  double (*log_sum_exp)(const float* x, int count, float greatest);       // NaN counts as -inf
};

// Those that this processor can run, fastest first, ending with nullptr.
const Kernels* const* supported_kernels();

}  // namespace llmsrv
