// A program's three pools, one for each kind of cache.
#pragma once

#include <algorithm>
#include <iterator>

#include "kv_pool.h"
#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct CachePlan {
  std::vector<CacheShape> attention;
  std::vector<StateShape> recurrent;
  int pages, window_pages, states;
  KvType key_type, value_type;
};

class Caches {
 public:
  Caches(const Kernels& kernels, const CachePlan& plan)
      : shapes_(plan.attention),
        pools_{KvPool(kernels, of_kind(shapes_, CacheKind::Full), plan.pages, plan.key_type, plan.value_type),
               KvPool(kernels, of_kind(shapes_, CacheKind::Window), plan.window_pages, plan.key_type, plan.value_type)},
        states_(plan.recurrent, plan.states) {}

  // Which pool one of the plan's attention caches is in, and which layer of it it is.
  [[nodiscard]] std::pair<KvPool*, int> locate(int cache) {
    const CacheKind kind = shapes_.at(cache).kind();
    const auto before = std::ranges::count(std::span(shapes_).first(cache), kind, &CacheShape::kind);
    return {&pool(kind), static_cast<int>(before)};
  }

  KvPool& pool(CacheKind kind) { return pools_.at(static_cast<size_t>(kind)); }
  [[nodiscard]] const StatePool& states() const { return states_; }

  template <class Visit>
  auto with_pool(CacheKind kind, const Visit& visit) {
    return kind == CacheKind::State ? visit(states_) : visit(pool(kind));
  }

  void apply(ThreadPool& threads, const std::vector<Move>& moves) {
    for (const CacheKind kind : {CacheKind::Full, CacheKind::Window, CacheKind::State}) {
      std::vector<Move> own;
      std::ranges::copy_if(moves, std::back_inserter(own), [kind](const Move& move) { return move.kind == kind; });
      with_pool(kind, [&](auto& each) { each.apply(threads, own); });
    }
  }

 private:
  static std::vector<CacheShape> of_kind(std::vector<CacheShape> shapes, CacheKind kind) {
    std::erase_if(shapes, [kind](const CacheShape& shape) { return shape.kind() != kind; });
    return shapes;
  }

  std::vector<CacheShape> shapes_;
  std::array<KvPool, 2> pools_;
  StatePool states_;
};

}  // namespace llmsrv
