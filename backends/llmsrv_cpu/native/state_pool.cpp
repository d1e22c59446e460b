#include "state_pool.h"

#include <algorithm>
#include <cstring>

#include "stage.h"

namespace llmsrv {

StatePool::StatePool(std::vector<StateShape> shapes, int states) : shapes_(std::move(shapes)), states_(states) {
  for (const StateShape& each : shapes_) {
    if (const auto* floats = std::get_if<size_t>(&each)) {
      offsets_.push_back(offsets_.back() + *floats);
      continue;
    }
    const auto& shape = std::get<DeltaShape>(each);
    const auto fits = [](int size) { return size > 0 && size <= kMostStateHead && size % kStateColumns == 0; };
    require(fits(shape.key_size) && fits(shape.value_size) && shape.taps > 0 && shape.taps <= kMostTaps &&
                shape.key_heads > 0 && shape.value_heads % shape.key_heads == 0,
            "recurrent heads must be multiples of 32 up to 256, after a convolution of up to 8 taps");
    offsets_.push_back(offsets_.back() + shape.floats());
  }
  for (int layer = 0; layer < std::ssize(shapes_); ++layer) {
    starts_.push_back(starts_.back() + (floats(layer) + kLanes - 1) / kLanes * kLanes);
  }
  memory_.reserve(sizeof(float) * starts_.back() * states);
}

const DeltaShape& StatePool::delta_shape(int layer) const {
  require(std::holds_alternative<DeltaShape>(shapes_.at(layer)), "a state is not that of a delta net");
  return std::get<DeltaShape>(shapes_[layer]);
}

void StatePool::check_cells(int first, int count) const {
  require(first >= 0 && count >= 0 && int64_t{first} + count <= states_, "a state lies outside the pool");
}

void StatePool::check(const Span& span) const {
  if (shapes_.empty()) return;
  check_cells(span.state, 1);
  int done = 0;
  for (const auto& [count, state] : span.saves) {
    check_cells(state, 1);
    require(count > done && count <= span.length, "a state is saved out of order");
    done = count;
  }
}

void StatePool::apply(ThreadPool& threads, std::span<const Move> moves) const {
  if (moves.empty()) return;
  for (const Move& move : moves) {
    check_cells(move.source, move.length);
    check_cells(move.target, move.length);
  }
  threads.run(static_cast<int>(shapes_.size()), [&](int layer, int /*thread*/) {
    for (const Move& move : moves) {
      for (int i = 0; i < move.length; ++i) {
        std::memmove(at(move.target + i, layer), at(move.source + i, layer), sizeof(float) * floats(layer));
      }
    }
  });
}

template <class Copy>
void StatePool::transfer(ThreadPool& threads, std::span<const int> cells, const Copy& copy) const {
  for (const int cell : cells) check_cells(cell, 1);
  threads.run(static_cast<int>(shapes_.size()), [&](int layer, int /*thread*/) {
    for (size_t index = 0; index < cells.size(); ++index) {
      float* own = at(cells[index], layer);  // NOLINT(misc-const-correctness): an import writes through it
      size_t neutral = index * offsets_.back() + offsets_[layer];
      if (std::holds_alternative<size_t>(shapes_[layer])) {
        copy(own, sizeof(float) * neutral, sizeof(float) * floats(layer));
        continue;
      }
      const DeltaShape& shape = delta_shape(layer);
      copy(own, sizeof(float) * neutral, sizeof(float) * shape.recent_floats());
      own += shape.recent_floats();
      neutral += shape.recent_floats();
      for (int head = 0; head < shape.value_heads; ++head, neutral += shape.head_floats()) {
        for (int column = 0; column < shape.value_size; column += kStateColumns) {
          for (int row = 0; row < shape.key_size; ++row, own += kStateColumns) {
            copy(own, sizeof(float) * (neutral + row * shape.value_size + column), sizeof(float) * kStateColumns);
          }
        }
      }
    }
  });
}

void StatePool::export_cells(ThreadPool& threads, std::span<const int> cells, uint8_t* out) const {
  transfer(threads, cells,
           [out](const float* own, size_t offset, size_t bytes) { std::memcpy(out + offset, own, bytes); });
}

void StatePool::import_cells(ThreadPool& threads, std::span<const int> cells, const uint8_t* data) const {
  transfer(threads, cells, [data](float* own, size_t offset, size_t bytes) { std::memcpy(own, data + offset, bytes); });
}

}  // namespace llmsrv
