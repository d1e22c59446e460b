#include "program.h"

#include <algorithm>
#include <stdexcept>

#include "pack.h"
#include "scores.h"

namespace llmsrv {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

void require_alike(const Buffer& a, const Buffer& b) {
  require(a.width() == b.width() && a.selected() == b.selected(), "an op's operands differ in shape");
}

std::vector<float> rows_of(const Buffer& buffer, int first, int stop) {
  std::vector<float> values;
  for (int row = first; row < stop; ++row)
    values.insert(values.end(), buffer.row(row), buffer.row(row) + buffer.width());
  return values;
}

}  // namespace

// Consecutive ops that need only their own token's row, run with no wait between them.
class RowStage final : public Stage {
 public:
  explicit RowStage(bool selected) : selected(selected) {}

  void run(const StepContext& step) override {
    constexpr int kLeastRows = 4;  // fewer cost less than handing them over
    const int rows = step.rows(selected);
    const int share = std::clamp(rows / step.threads.size(), kLeastRows, kPageTokens);
    step.threads.run(ceil_div(rows, share), [&](int task, int /*thread*/) {
      for (int row = task * share; row < std::min(rows, (task + 1) * share); ++row) {
        for (const auto& op : ops) op(step, row);
      }
    });
  }

  const bool selected;
  std::vector<std::function<void(const StepContext&, int)>> ops;
};

Program::Program(const Kernels& kernels, int threads, std::vector<CacheShape> caches, int pages, KvType key_type,
                 KvType value_type)
    : kernels_(kernels), kv_(kernels, std::move(caches), pages, key_type, value_type), threads_(std::max(1, threads)) {}

Buffer& Program::new_buffer(int width, bool quantized, bool selected) {
  return buffers_.emplace_back(kernels_, width, quantized, selected);
}

Matrix& Program::new_matrix(WeightType type, int rows, int columns) {
  require(rows > 0 && source_row_bytes(type, columns) > 0, "a matrix's rows are not whole blocks");
  Matrix& matrix = matrices_.emplace_back(Matrix{type, rows, columns, nullptr});
  matrix.data = weights_.allocate(matrix.strips() * matrix.strip_bytes());
  return matrix;
}

void Program::pack(const Matrix& matrix, int first_row, const uint8_t* source, int rows, size_t row_bytes) {
  require(first_row >= 0 && first_row % kStripRows == 0 && first_row + rows <= matrix.rows &&
              row_bytes == source_row_bytes(matrix.type, matrix.columns),
          "these rows do not fit the matrix");
  threads_.run(ceil_div(rows, kStripRows), [&](int task, int /*thread*/) {
    const int row = task * kStripRows;
    pack_strip(matrix, first_row / kStripRows + task, source + row * row_bytes, std::min(kStripRows, rows - row));
  });
}

const float* Program::keep_vector(std::span<const float> values, int width) {
  require(std::ssize(values) == width, "a vector does not fit its op");
  auto* kept = reinterpret_cast<float*>(weights_.allocate(sizeof(float) * round_up(width, kBlockColumns)));
  std::ranges::copy(values, kept);
  return kept;
}

void Program::add_stage(std::unique_ptr<Stage> stage) {
  stages_.push_back(std::move(stage));
  open_rows_ = nullptr;
}

void Program::add_row_op(bool selected, RowOp op) {
  if (!open_rows_ || open_rows_->selected != selected) {
    auto stage = std::make_unique<RowStage>(selected);
    open_rows_ = stage.get();
    stages_.push_back(std::move(stage));
  }
  open_rows_->ops.push_back(std::move(op));
}

template <class Write>
void Program::write_rows(const Buffer& out, Write write) {
  add_row_op(out.selected(), [&out, write](const StepContext& step, int row) {
    write(step, row, out.row(row));
    out.quantize(row, 0, out.row(row), out.stride());
  });
}

void Program::read_hidden(const Buffer& out) {
  const size_t width = hidden_width_ = out.width();
  write_rows(out, [width](const StepContext& step, int row, float* to) {
    std::copy_n(&step.batch.hidden[row * width], width, to);
  });
}

void Program::look_up(const Matrix& table, const Buffer& out) {
  require(table.columns == out.width(), "a table does not fit its output");
  vocabulary_ = vocabulary_ ? std::min(vocabulary_, table.rows) : table.rows;
  write_rows(out, [&table](const StepContext& step, int row, float* to) {
    step.kernels.matrix_row(table, step.batch.tokens[row], to);
  });
}

void Program::select(const Buffer& x, const Buffer& out) {
  require(x.width() == out.width() && !x.selected() && out.selected(), "select goes from all rows to wanted rows");
  write_rows(out, [&x](const StepContext& step, int row, float* to) {
    std::copy_n(x.row(step.selection[row]), x.width(), to);
  });
}

void Program::norm(const Buffer& x, const float* weight, float epsilon, const Buffer& out) {
  require_alike(x, out);
  write_rows(out, [&x, weight, epsilon](const StepContext& step, int row, float* to) {
    step.kernels.rms_norm(x.row(row), weight, x.width(), epsilon, to);
  });
}

const Program::Turns& Program::turns_for(const Rotation& rotation) {
  for (const Turns& known : turns_) {
    if (known.rotation.frequencies == rotation.frequencies) return known;
  }
  Turns& turns = turns_.emplace_back(Turns{rotation, {}});
  add_row_op(false, [&turns](const StepContext& step, int row) {
    turns.rotation.turn_for(step.positions[row], turns.table.data() + size_t{2} * row * turns.rotation.pairs());
  });
  return turns;
}

void Program::rope(const Buffer& x, const Rotation& rotation, int head_size, const Buffer& out) {
  require_alike(x, out);
  const int pairs = rotation.pairs();
  require(!x.selected() && pairs > 0 && 2 * pairs <= head_size && x.width() % head_size == 0,
          "a rotation does not fit its heads");
  write_rows(out, [&x, &turns = turns_for(rotation), pairs, head_size](const StepContext& step, int row, float* to) {
    const float* cos = turns.table.data() + size_t{2} * row * pairs;
    std::copy_n(x.row(row), x.width(), to);
    for (int column = 0; column < x.width(); column += head_size)
      step.kernels.rotate(cos, cos + pairs, pairs, to + column);
  });
}

void Program::silu_times(const Buffer& gate, const Buffer& up, const Buffer& out) {
  require_alike(gate, out);
  require_alike(up, out);
  write_rows(out, [&gate, &up](const StepContext& step, int row, float* to) {
    step.kernels.silu_times(gate.row(row), up.row(row), up.stride(), to);
  });
}

void Program::add(const Buffer& a, const Buffer& b, const Buffer& out) {
  require_alike(a, out);
  require_alike(b, out);
  write_rows(out, [&a, &b](const StepContext& step, int row, float* to) {
    step.kernels.add(a.row(row), b.row(row), a.stride(), to);
  });
}

void Program::project(const Buffer& x, std::vector<Projection> projections) {
  add_stage(std::make_unique<ProjectStage>(x, std::move(projections), threads_));
}

void Program::attend(const Buffer& q, const Buffer& k, const Buffer& v, int layer, float scale, const Buffer& out) {
  const CacheShape& shape = kv_.shape(layer);
  require_alike(k, v);
  require(!k.selected() && k.width() == shape.kv_heads * shape.head_size, "keys do not fit their cache");
  add_row_op(false, [&k, &v, layer](const StepContext& step, int row) {
    step.kv.write(layer, step.cells[row], k.row(row), v.row(row));
  });
  add_stage(std::make_unique<AttendStage>(q, out, layer, shape, scale, attend_scratch_));
  // A block may straddle heads, so quantizing waits for all of them.
  if (out.quantized()) write_rows(out, [](const StepContext& /*step*/, int /*row*/, float* /*to*/) {});
}

void Program::finish(const Buffer& result, const Buffer* states) {
  require(!stages_.empty() && result.selected() == (states != nullptr) && (!states || states->selected()),
          "logits and states must be of the selected rows");
  result_ = &result;
  states_ = states;
}

void Program::locate_tokens(StepContext& step) const {
  for (const Span& span : step.batch.spans) {
    require(span.position >= 0 && span.length > 0 &&
                int64_t{span.position} + span.length <= std::ssize(span.pages) * kPageTokens,
            "a span runs past its page table");
    require(std::ranges::all_of(span.pages, [&](int page) { return page >= 0 && page < kv_.pages(); }),
            "a page lies outside the pool");
    for (int position = span.position; position < span.position + span.length; ++position) {
      step.positions.push_back(position);
      step.cells.push_back(span.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
    }
  }
}

void Program::check_inputs(const Batch& batch, int tokens) const {
  require(result_ != nullptr, "the program is not finished");
  require(std::ssize(batch.hidden) == int64_t{tokens} * hidden_width_, "the hidden states do not match the spans");
  if (vocabulary_) {
    require(std::ssize(batch.tokens) == tokens, "the tokens do not match the spans");
    require(std::ranges::all_of(batch.tokens, [&](int id) { return id >= 0 && id < vocabulary_; }),
            "a token lies outside the vocabulary");
  }
  require(std::ranges::all_of(batch.state_rows, [&](int row) { return row >= 0 && row < tokens; }),
          "a state row lies outside the batch");
  for (const Want& want : batch.wants) {
    require(want.row >= 0 && want.row < tokens && want.top_k >= 0, "a want names a row outside the batch");
    require(!result_->selected() || want.allowed.empty() || std::ssize(want.allowed) * 32 >= result_->width(),
            "a mask is shorter than the vocabulary");
  }
}

void Program::run_stage(size_t index, const StepContext& step) {
  const Bytes* next = nullptr;
  for (size_t ahead = 1; !next && ahead <= stages_.size(); ++ahead) {
    next = stages_[(index + ahead) % stages_.size()]->first_reads();
  }
  threads_.expect(next);
  stages_[index]->run(step);
}

StepResult Program::step(const Batch& batch) {
  StepContext step{kernels_, threads_, kv_, batch, {}, {}, {}};
  locate_tokens(step);
  for (const Want& want : batch.wants) step.selection.push_back(want.row);
  step.selection.insert(step.selection.end(), batch.state_rows.begin(), batch.state_rows.end());
  check_inputs(batch, step.tokens());
  kv_.apply(threads_, batch.moves);
  if (step.tokens() == 0) return {};
  for (Buffer& buffer : buffers_) buffer.reserve(step.rows(buffer.selected()));
  for (Turns& turns : turns_) turns.table.resize(size_t{2} * step.tokens() * turns.rotation.pairs());
  for (size_t index = 0; index + 1 < stages_.size(); ++index) run_stage(index, step);
  if (states_) return run_head(step);
  run_stage(stages_.size() - 1, step);
  return {{}, rows_of(*result_, 0, step.tokens()), {}};
}

StepResult Program::run_head(StepContext& step) {
  const int wants = static_cast<int>(step.batch.wants.size());
  StepResult result{std::vector<Scores>(wants), {}, rows_of(*states_, wants, step.rows(true))};
  step.selection.resize(wants);  // the state rows need no logits
  run_stage(stages_.size() - 1, step);
  threads_.run(wants, [&](int row, int /*thread*/) {
    result.scores[row] = score_row(kernels_, result_->row(row), result_->width(), step.batch.wants[row]);
  });
  return result;
}

}  // namespace llmsrv
