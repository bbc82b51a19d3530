// Stacks, and switching between them. x86-64 only, like ROCm's packages.
#pragma once

#include <cstdint>
#include <vector>

#include "host_module.h"

// Saves the running fiber in `from`, and continues the one that was saved as `to`.
extern "C" void switch_fiber(void** from, void* to);

namespace vgpu {

// A stack for each thread of the largest block. The last one given back is the next one taken, so
// threads that never wait all run on one stack, which stays in the cache.
class Stacks {
 public:
  Stacks();
  Span span() const { return span_; }
  uintptr_t take();
  void give_back(uintptr_t top) { free_.push_back(top); }

 private:
  Span span_;
  std::vector<uintptr_t> free_;
};

// A fiber that will call `start`, which must not return.
void* new_fiber(uintptr_t stack_top, void (*start)());

}  // namespace vgpu
