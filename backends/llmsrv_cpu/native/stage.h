// A program is a list of stages. Each one's tasks run in parallel, and the next starts when they are done.
#pragma once

#include <vector>

#include "batch.h"
#include "buffer.h"
#include "kv_pool.h"
#include "thread_pool.h"

namespace llmsrv {

struct StepContext {
  const Kernels& kernels;
  ThreadPool& threads;
  KvPool& kv;
  const Batch& batch;
  std::vector<int> positions, cells;  // of each token
  std::vector<int> selection;         // the wants' rows, then the state rows

  [[nodiscard]] int tokens() const { return static_cast<int>(positions.size()); }
  [[nodiscard]] int rows(bool selected) const { return selected ? static_cast<int>(selection.size()) : tokens(); }
};

class Stage {
 public:
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;
  virtual void run(const StepContext& step) = 0;
  // The weights that each thread reads first when there are few tokens, or nullptr.
  [[nodiscard]] virtual const Bytes* first_reads() const { return nullptr; }
};

}  // namespace llmsrv
