#include "program.h"

#include <cxxabi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "lattice.h"
#include "pack.h"
#include "scores.h"

namespace llmsrv {
namespace {

bool all_below(const std::vector<int>& numbers, int bound) {
  return std::ranges::all_of(numbers, [bound](int number) { return number >= 0 && number < bound; });
}

std::vector<float> rows_of(const Buffer& buffer, int first, int stop) {
  std::vector<float> values;
  values.reserve(static_cast<size_t>(stop - first) * buffer.width());
  for (int row = first; row < stop; ++row)
    values.insert(values.end(), buffer.row(row), buffer.row(row) + buffer.width());
  return values;
}

void check_images(const Span& span) {
  int done = span.position;
  for (const auto& [start, stop] : span.images) {
    require(done <= start && start < stop && stop <= span.position + span.length,
            "an image lies outside its span, or is out of order");
    done = stop;
  }
}

// Counts the steps of all programs that are running or waiting for a turn, for as long as it lives.
class StepUnderWay {
 public:
  StepUnderWay() { ++count(); }
  StepUnderWay(const StepUnderWay&) = delete;
  StepUnderWay& operator=(const StepUnderWay&) = delete;
  ~StepUnderWay() { --count(); }

  static std::atomic<int>& count() {
    static std::atomic<int> steps{0};
    return steps;
  }
};

// Copies on the caller's thread alone while another model computes. A load would otherwise wait a step for each piece.
template <class Copy>
void copy_on(ThreadPool& threads, const Copy& copy) {
  if (StepUnderWay::count() > 0) {
    ThreadPool alone(1);
    copy(alone);
  } else {
    const ThreadPool::Turn turn(threads);
    copy(threads);
  }
}

}  // namespace

Program::Program(const Kernels& kernels, int threads, const CachePlan& plan)
    : kernels_(kernels),
      caches_(kernels, plan),
      shared_threads_(ThreadPool::shared(std::max(1, threads))),
      threads_(*shared_threads_) {}

Program::~Program() { threads_.stop_reading(); }

Buffer& Program::new_buffer(int width, bool quantized, bool selected) {
  return buffers_.emplace_back(kernels_, width, quantized, selected);
}

Matrix& Program::new_matrix(WeightType type, int rows, int columns, std::span<const uint8_t> lattice) {
  Matrix& matrix = borrow_matrix({type, rows, columns, nullptr}, lattice);
  matrix.data = weights_.allocate(held_bytes(matrix));
  return matrix;
}

Matrix& Program::borrow_matrix(Matrix matrix, std::span<const uint8_t> lattice) {
  require(matrix.rows > 0 && source_row_bytes(matrix.type, matrix.columns) > 0, "a matrix's rows are not whole blocks");
  require(lattice.size() == lattice_bytes(matrix.type), "a lattice does not fit its type");
  matrix.lattice = lattices_.try_emplace(matrix.type, lattice.begin(), lattice.end()).first->second.data();
  return matrices_.emplace_back(matrix);
}

void Program::pack_into(const Matrix& matrix, const uint8_t* source, size_t row_bytes) {
  require(row_bytes == source_row_bytes(matrix.type, matrix.columns), "these rows are not of the matrix's form");
  copy_on(threads_, [&](ThreadPool& threads) {
    threads.run(matrix.strips(), [&](int strip, int /*thread*/) {
      const int row = strip * kStripRows;
      std::fill_n(matrix.strip(strip), matrix.strip_bytes(), 0);
      pack_strip(matrix, strip, source + row * row_bytes, std::min(kStripRows, matrix.rows - row));
    });
  });
}

void Program::pack(const Matrix& matrix, int first_row, const uint8_t* source, int rows, size_t row_bytes) {
  require(first_row >= 0 && first_row % kStripRows == 0 && first_row + rows <= matrix.rows,
          "these rows do not fit the matrix");
  pack_into({matrix.type, rows, matrix.columns, matrix.strip(first_row / kStripRows)}, source, row_bytes);
}

const float* Program::keep_vector(std::span<const float> values, int width) {
  require(std::ssize(values) == width, "a vector does not fit its op");
  auto* kept = reinterpret_cast<float*>(weights_.allocate(sizeof(float) * round_up(width, kBlockColumns)));
  std::ranges::copy(values, kept);
  return kept;
}

size_t Program::place_weights(std::vector<int> node_of_thread) {
  require(std::ssize(node_of_thread) == threads_.size(), "the nodes do not match the threads");
  NodeMover mover(std::move(node_of_thread));
  for (const auto& stage : stages_) stage->place_weights(mover);
  return mover.finish();
}

size_t Program::cell_bytes(CacheKind kind) {
  return caches_.with_pool(kind, [](const auto& pool) { return pool.cell_bytes(); });
}

void Program::export_kv(CacheKind kind, std::span<const int> cells, uint8_t* out) {
  copy_on(threads_, [&](ThreadPool& threads) {
    caches_.with_pool(kind, [&](auto& pool) { pool.export_cells(threads, cells, out); });
  });
}

void Program::import_kv(CacheKind kind, std::span<const int> cells, const uint8_t* data) {
  copy_on(threads_, [&](ThreadPool& threads) {
    caches_.with_pool(kind, [&](auto& pool) { pool.import_cells(threads, cells, data); });
  });
}

void Program::finish_with_logits(const Buffer& logits, const Buffer& last_hidden) {
  require(logits.selected() && last_hidden.selected(), "logits and last hidden states must be of the selected rows");
  logits_ = &logits;
  last_hidden_ = &last_hidden;
  end_part();
}

void Program::finish_with_outputs(std::vector<const Buffer*> outputs) {
  require(std::ranges::none_of(outputs, &Buffer::selected), "outputs must have every row");
  parts_.back().outputs = std::move(outputs);
  end_part();
}

void Program::end_part() {
  require(parts_.back().first_stage < stages_.size(), "a part has no ops");
  parts_.back().end_stage = stages_.size();
  parts_.emplace_back().first_stage = stages_.size();
  open_rows_ = nullptr;
}

void Program::locate_tokens(StepContext& step) {
  for (const Span& span : step.batch.spans) {
    caches_.states().check(span);
    for (const CacheKind kind : {CacheKind::Full, CacheKind::Window}) {
      const KvPool& pool = caches_.pool(kind);
      if (kind == CacheKind::Window && !caches_.has_windows()) continue;
      const std::vector<int>& pages = span.table(kind);
      require(span.position >= 0 && span.length > 0 &&
                  std::max<int64_t>(int64_t{span.position} + span.length, span.seen) <= std::ssize(pages) * kPageTokens,
              "a span runs past its page table");
      require(all_below(pages, pool.pages()), "a page lies outside the pool");
      for (int position = span.position; position < span.position + span.length; ++position) {
        step.cells.at(static_cast<size_t>(kind))
            .push_back(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
      }
    }
    check_images(span);
    for (int offset = 0; offset < span.length; ++offset) step.positions.push_back(span.position + offset);
  }
  const std::span<const int> yx = step.batch.yx_positions;
  require(yx.empty() || (yx.size() == 2 * step.positions.size() && std::ranges::min(yx) >= 0),
          "the positions by y and x do not match the spans, or one lies outside the model");
  const std::vector<int>& given = step.batch.positions;
  if (given.empty()) return;
  require(given.size() == step.positions.size() && std::ranges::min(given) >= 0,
          "the positions do not match the spans, or one lies outside the model");
  step.positions = given;
}

void Program::locate_embeddings(StepContext& step) const {
  const Batch& batch = step.batch;
  if (embedding_width_ == 0) return;
  const size_t rows = batch.embedding_rows.size();
  const size_t width = rows ? batch.embeddings.size() / rows : embedding_width_;
  require(batch.embeddings.size() == rows * width && std::cmp_greater_equal(width, embedding_width_),
          "the embeddings do not match their rows");
  if (batch.embedding_rows.empty()) return;
  step.embeddings.resize(step.tokens());
  const float* next = batch.embeddings.data();
  for (const int row : batch.embedding_rows) {
    require(row >= 0 && row < step.tokens() && !step.embeddings[row],
            "an embedding's row lies outside the batch, or is given twice");
    step.embeddings[row] = next;
    next += width;
  }
}

void Program::check_inputs(const StepContext& step) const {
  const Batch& batch = step.batch;
  const int tokens = step.tokens();
  require(batch.part >= 0 && batch.part + 1L < std::ssize(parts_), "a part lies outside the graph");
  const auto fits = [tokens](std::span<const float> input, int width) {
    return std::ssize(input) == int64_t{tokens} * width;
  };
  require(tokens == 0 || std::ranges::equal(batch.inputs, parts_[batch.part].input_widths, fits),
          "an input is missing, or does not match the spans");
  for (const auto& [by, rows] : tables_) {
    const std::vector<int>& indices = step.indices(by);
    require(std::ssize(indices) == tokens || (by == Lookup::TokenType && indices.empty()),
            "the tokens do not match the spans");
    require(all_below(indices, rows), by == Lookup::Token ? "a token lies outside the vocabulary"
                                                          : "a position or token type lies outside the model");
  }
  require(all_below(batch.last_hidden_rows, tokens), "a last hidden row lies outside the batch");
  for (const LogitsRequest& request : batch.logits_requests) {
    require(request.row >= 0 && request.row < tokens && request.top_k >= 0, "a request names a row outside the batch");
    require(!logits_ || request.allowed.empty() || std::ssize(request.allowed) * 32 >= logits_->width(),
            "a mask is shorter than the vocabulary");
  }
}

void Program::run_stage(size_t index, const StepContext& step) {
  const Bytes* next = nullptr;
  for (size_t ahead = 1; !next && ahead <= stages_.size(); ++ahead) {
    next = stages_[(index + ahead) % stages_.size()]->first_reads();
  }
  threads_.expect(next);
  Stage& stage = *stages_[index];
  if (!seconds_) return stage.run(step);
  const auto started = std::chrono::steady_clock::now();
  stage.run(step);
  (*seconds_)[typeid(stage)] += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

std::map<std::string, double> Program::stop_timing() {
  std::map<std::string, double> by_name;
  for (const auto& [type, seconds] : std::exchange(seconds_, {}).value_or(std::map<std::type_index, double>())) {
    const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                      free);
    const std::string whole = name ? name.get() : type.name();
    by_name[whole.substr(whole.rfind(':') + 1)] = seconds;
  }
  return by_name;
}

StepResult Program::step(const Batch& batch) {
  StepContext step{kernels_, threads_, batch, grouped_, tuner_, {}, {}, {}, {}};
  locate_tokens(step);
  locate_embeddings(step);
  for (const LogitsRequest& request : batch.logits_requests) step.selection.push_back(request.row);
  if (step.selection != batch.last_hidden_rows) {  // a drafter asks for the same rows, which are then computed once
    step.selection.insert(step.selection.end(), batch.last_hidden_rows.begin(), batch.last_hidden_rows.end());
  }
  check_inputs(step);
  locate_adapters(step);
  const StepUnderWay under_way;
  const ThreadPool::Turn turn(threads_);
  caches_.apply(threads_, batch.moves);
  if (step.tokens() == 0) return {};
  for (Buffer& buffer : buffers_) buffer.reserve(step.rows(buffer.selected()));
  Part& part = parts_[batch.part];
  for (RopeTable& rope : part.rope_tables) rope.values.resize(size_t{2} * step.tokens() * rope.rotation.pairs());
  for (size_t index = part.first_stage; index + 1 < part.end_stage; ++index) run_stage(index, step);
  if (logits_) return run_head(step);
  run_stage(part.end_stage - 1, step);
  StepResult result;
  for (const Buffer* output : part.outputs) result.outputs.push_back(rows_of(*output, 0, step.tokens()));
  return result;
}

StepResult Program::run_head(StepContext& step) {
  const int logits_requests = static_cast<int>(step.batch.logits_requests.size());
  const int first_hidden = step.rows(true) - static_cast<int>(step.batch.last_hidden_rows.size());
  StepResult result{std::vector<Scores>(logits_requests), {}, rows_of(*last_hidden_, first_hidden, step.rows(true))};
  step.selection.resize(logits_requests);  // the last hidden rows need no logits
  run_stage(stages_.size() - 1, step);
  threads_.run(logits_requests, [&](int row, int /*thread*/) {
    result.scores[row] = score_row(kernels_, logits_->row(row), logits_->width(), step.batch.logits_requests[row]);
  });
  return result;
}

}  // namespace llmsrv
