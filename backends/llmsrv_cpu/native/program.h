// A range of layers, built once op by op, then run a step at a time.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "attend.h"
#include "project.h"

namespace llmsrv {

class RowStage;

class Program {
 public:
  Program(const Kernels& kernels, int threads, std::vector<CacheShape> caches, int pages, KvType key_type,
          KvType value_type);

  // Storage. It lives as long as the program.
  Buffer& new_buffer(int width, bool quantized, bool selected);
  Matrix& new_matrix(WeightType type, int rows, int columns);
  void pack(const Matrix& matrix, int first_row, const uint8_t* source, int rows, size_t row_bytes);
  const float* keep_vector(std::span<const float> values, int width);

  // Ops, in the order in which they run. An output is never also an input.
  void read_hidden(const Buffer& out);
  void look_up(const Matrix& table, const Buffer& out);
  void select(const Buffer& x, const Buffer& out);
  void norm(const Buffer& x, const float* weight, float epsilon, const Buffer& out);
  void rope(const Buffer& x, const Rotation& rotation, int head_size, const Buffer& out);
  void silu_times(const Buffer& gate, const Buffer& up, const Buffer& out);
  void add(const Buffer& a, const Buffer& b, const Buffer& out);
  void project(const Buffer& x, std::vector<Projection> projections);
  void attend(const Buffer& q, const Buffer& k, const Buffer& v, int layer, float scale, const Buffer& out);
  // With `states`, the last op is a matmul from them to logits. Without, the result is hidden states.
  void finish(const Buffer& result, const Buffer* states);

  StepResult step(const Batch& batch);
  void export_kv(std::span<const int> cells, uint8_t* out) { kv_.export_cells(threads_, cells, out); }
  void import_kv(std::span<const int> cells, const uint8_t* data) { kv_.import_cells(threads_, cells, data); }
  KvPool& kv() { return kv_; }

 private:
  using RowOp = std::function<void(const StepContext&, int row)>;

  // One rotation's cosines and sines for each token of the step. All layers share them.
  struct Turns {
    Rotation rotation;
    std::vector<float> table;
  };

  void add_row_op(bool selected, RowOp op);
  template <class Write>
  void write_rows(const Buffer& out, Write write);
  void add_stage(std::unique_ptr<Stage> stage);
  const Turns& turns_for(const Rotation& rotation);
  void locate_tokens(StepContext& step) const;
  void check_inputs(const Batch& batch, int tokens) const;
  void run_stage(size_t index, const StepContext& step);
  StepResult run_head(StepContext& step);

  const Kernels& kernels_;
  KvPool kv_;
  Arena weights_;
  std::deque<Matrix> matrices_;
  std::deque<Buffer> buffers_;
  std::deque<Turns> turns_;
  AttendScratch attend_scratch_;
  std::vector<std::unique_ptr<Stage>> stages_;
  RowStage* open_rows_ = nullptr;
  int vocabulary_ = 0, hidden_width_ = 0;  // of whichever input the program takes
  const Buffer* result_ = nullptr;
  const Buffer* states_ = nullptr;
  ThreadPool threads_;  // last, so that it stops reading ahead before the stages go
};

}  // namespace llmsrv
