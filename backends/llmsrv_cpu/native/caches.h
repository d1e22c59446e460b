// A program's pools, for each kind of cache. Its pages hold either keys and values, or entries.
#pragma once

#include <algorithm>
#include <iterator>

#include "entry_pool.h"
#include "kv_pool.h"
#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct CachePlan {
  std::vector<CacheShape> attention;
  std::vector<StateShape> recurrent;
  int pages, window_pages, states;
  KvType key_type, value_type;
  std::vector<EntryShape> entries{};
};

class Caches {
 public:
  Caches(const Kernels& kernels, const CachePlan& plan)
      : shapes_(plan.attention),
        pools_{KvPool(kernels, of_kind(shapes_, CacheKind::Full), plan.pages, plan.key_type, plan.value_type),
               KvPool(kernels, of_kind(shapes_, CacheKind::Window), plan.window_pages, plan.key_type, plan.value_type)},
        entry_pools_{EntryPool(kernels, plan.entries, CacheKind::Full, plan.pages, plan.key_type),
                     EntryPool(kernels, plan.entries, CacheKind::Window, plan.window_pages, plan.key_type)},
        has_entries_(!plan.entries.empty()),
        states_(plan.recurrent, plan.states) {
    require(plan.attention.empty() || !has_entries_, "compressed attention cannot share a device with the usual kind");
  }

  // Which pool one of the plan's attention caches is in, and which layer of it it is.
  [[nodiscard]] std::pair<KvPool*, int> locate(int cache) {
    const CacheKind kind = shapes_.at(cache).kind();
    const auto before = std::ranges::count(std::span(shapes_).first(cache), kind, &CacheShape::kind);
    return {&pool(kind), static_cast<int>(before)};
  }

  KvPool& pool(CacheKind kind) { return pools_.at(static_cast<size_t>(kind)); }
  [[nodiscard]] const StatePool& states() const { return states_; }

  [[nodiscard]] const EntryPool& pool_of_entries(int cache) const {
    return entry_pools_.at(static_cast<size_t>(entry_pools_[0].shape(cache).kind()));
  }
  [[nodiscard]] bool has_windows() const { return pools_[1].cell_bytes() + entry_pools_[1].cell_bytes() > 0; }

  void release_pages(int first) {
    pools_[0].release_pages(first);
    entry_pools_[0].release_pages(first);
  }

  template <class Visit>
  auto with_pool(CacheKind kind, const Visit& visit) {
    if (kind == CacheKind::State) return visit(states_);
    return has_entries_ ? visit(entry_pools_.at(static_cast<size_t>(kind))) : visit(pool(kind));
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
  std::array<EntryPool, 2> entry_pools_;
  bool has_entries_;
  StatePool states_;
};

}  // namespace llmsrv
