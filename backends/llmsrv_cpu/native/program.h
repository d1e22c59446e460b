// A segment of a graph, built once op by op, then run a step at a time.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeindex>

#include "attend.h"
#include "caches.h"
#include "compress.h"
#include "compressed_attention.h"
#include "convolution.h"
#include "delta.h"
#include "experts.h"
#include "hyper_connections.h"
#include "mamba.h"
#include "ngrams.h"
#include "project.h"

namespace llmsrv {

class RowStage;

struct Normalizing {
  int size;  // of each head that is normalized on its own
  const float* weight;
  float epsilon;
  bool centred = false;
  const float* bias = nullptr;
};

class Program {
 public:
  Program(const Kernels& kernels, int threads, const CachePlan& plan);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  // Storage. It lives as long as the program.
  Buffer& new_buffer(int width, bool quantized, bool selected);
  Matrix& new_matrix(WeightType type, int rows, int columns, std::span<const uint8_t> lattice);
  void pack(const Matrix& matrix, int first_row, const uint8_t* source, int rows, size_t row_bytes);
  // Its data is the caller's, who keeps it for as long as the program.
  Matrix& borrow_matrix(Matrix matrix, std::span<const uint8_t> lattice);
  // Packs all the rows of any matrix, whose data need not be zero.
  void pack_into(const Matrix& matrix, const uint8_t* source, size_t row_bytes);
  [[nodiscard]] bool lock_weights() const { return weights_.lock(); }
  const float* keep_vector(std::span<const float> values, int width);

  // Ops, in the order in which they run. An output is never also an input.
  void read_input(const Buffer& out);
  void look_up(const Matrix& table, Lookup by, const Buffer& out);
  void replace_rows(const Buffer& x, const Buffer& out);
  void add_embeddings(const Buffer& x, int start, const Buffer& out);
  void clamp(const Buffer& x, float low, float high, const Buffer& out);
  void select(const Buffer& x, const Buffer& out);
  void norm(const Buffer& x, Normalizing how, const Buffer& out);
  void rope(const Buffer& x, const Rotation& rotation, int head_size, const Buffer& out);
  void activate(Activation function, const Buffer& gate, const Buffer* up, const Buffer& out);
  void scale(const Buffer& x, const float* factors, const Buffer& out);
  void columns(const Buffer& x, int start, const Buffer& out);
  void join(const Buffer& a, const Buffer& b, const Buffer& out);
  void add(const Buffer& a, const Buffer& b, const Buffer& out);
  void project(const Buffer& x, std::vector<Projection> projections);
  void head_linear(const Buffer& x, const std::vector<const Matrix*>& matrices, int kept, const Buffer& out);
  void remember(const Buffer& k, const Buffer* v, int cache);  // a latent cache takes no values
  void attend(const Buffer& q, int cache, Scoring scoring, const Buffer& out);
  void convolve(const Buffer& x, int cache, ConvolutionWeights weights, const Buffer& out);
  void mamba_scan(const Buffer& x, const Buffer& steps, int cache, MambaShape shape, MambaWeights weights,
                  const Buffer& out);
  void gated_delta(const Buffer& x, const Buffer& alpha, const Buffer& beta, int cache, DeltaWeights weights,
                   const Buffer& out);
  void mix_experts(const Buffer& x, const Buffer& scores, const std::vector<Expert>& experts, Routing routing,
                   const Buffer& out);
  // Without an update it collapses the streams, and with one it expands them.
  void connect_streams(const Buffer& x, const Buffer* update, const Buffer& mixes, HyperConnection how,
                       const Buffer& out);
  void pair_rope(const Buffer& x, const Rotation& rotation, int head_size, int ratio, const Buffer& out);
  void compress(const Buffer& x, const Buffer& gates, int cache, Pooling how, const Buffer& out);
  [[nodiscard]] EntrySource entry_source(int cache, const Buffer& latest) const;
  void top_entries(const Buffer& q, const Buffer& weights, const EntrySource& keys, const Buffer& out);
  void attend_compressed(const Buffer& q, std::vector<EntrySource> sources, EntryScoring scoring, const Buffer& out);
  void delayed_rope(const Buffer& x, const Rotation& rotation, int cache, const Buffer& out);
  void top_blocks(const Buffer& q, int cache, int block, const Buffer& out);
  void attend_sparsely(const Buffer& q, const Buffer& blocks, int cache, int block, float scale, const Buffer& out);
  void ngram_rows(NgramTable table, NgramHash hash, int cache, const Buffer& out);
  void rooted_dots(const Buffer& a, const Buffer& b, const Buffer& out);
  // One of these two comes last, and the second may end each of several parts.
  // With logits, the last op must be the one that computes them from `last_hidden`.
  void finish_with_logits(const Buffer& logits, const Buffer& last_hidden);
  void finish_with_outputs(std::vector<const Buffer*> outputs);

  [[nodiscard]] ThreadPool& threads() const { return threads_; }
  // Moves each weight to the node of the thread that reads it, and gives how many bytes are there.
  size_t place_weights(std::vector<int> node_of_thread);

  StepResult step(const Batch& batch);
  // Between these two, steps add up their seconds for each class of stage.
  void start_timing() { seconds_.emplace(); }
  std::map<std::string, double> stop_timing();
  size_t cell_bytes(CacheKind kind);
  void export_kv(CacheKind kind, std::span<const int> cells, uint8_t* out);
  void import_kv(CacheKind kind, std::span<const int> cells, const uint8_t* data);
  void release_pages(int first) { caches_.release_pages(first); }

 private:
  using RowOp = std::function<void(const StepContext&, int row)>;

  // One rotation's cosines and sines for each token of the step. All layers share them.
  struct RopeTable {
    Rotation rotation;
    std::vector<float> values;
  };

  // The stages that one step runs, which are all of them unless the graph has parts.
  struct Part {
    size_t first_stage = 0, end_stage = 0;
    std::vector<int> input_widths;
    std::deque<RopeTable> rope_tables;
    std::vector<const Buffer*> outputs;
  };

  void end_part();
  void add_row_op(bool selected, RowOp op);
  template <class Write>
  void write_rows(const Buffer& out, const Write& write);
  void add_stage(std::unique_ptr<Stage> stage);
  void add_head_stage(std::unique_ptr<Stage> stage, const Buffer& out);
  const RopeTable& rope_table_for(const Rotation& rotation);
  void locate_tokens(StepContext& step);
  void locate_embeddings(StepContext& step) const;
  void check_inputs(const StepContext& step) const;
  void run_stage(size_t index, const StepContext& step);
  StepResult run_head(StepContext& step);

  const Kernels& kernels_;
  Caches caches_;
  Arena weights_;
  std::deque<Matrix> matrices_;
  std::map<WeightType, std::vector<uint8_t>> lattices_;
  std::deque<Buffer> buffers_;
  std::deque<Part> parts_{1};          // the last is still being built
  std::map<int, Buffer> head_inputs_;  // by width, for all layers
  GroupedRows grouped_;
  LeadTuner tuner_;
  Region adapter_scratch_, delta_scratch_;
  AttendScratch attend_scratch_;
  EntryScratch entry_scratch_;
  ExpertScratch expert_scratch_;
  ExpertStage* last_experts_ = nullptr;
  std::vector<std::unique_ptr<Stage>> stages_;
  RowStage* open_rows_ = nullptr;
  std::optional<std::map<std::type_index, double>> seconds_;
  std::vector<std::pair<Lookup, int>> tables_;  // with their rows
  int embedding_width_ = 0;                     // how many of their columns it reads
  const Buffer* logits_ = nullptr;
  const Buffer* last_hidden_ = nullptr;
  std::shared_ptr<ThreadPool> shared_threads_;
  ThreadPool& threads_;  // to be used only with a turn
};

}  // namespace llmsrv
