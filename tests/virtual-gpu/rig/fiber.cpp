#include "fiber.h"

#include "pages.h"

// swapcontext would make a system call at every switch. The jump in place of a return keeps the
// processor from predicting it by the other fiber's calls.
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace vgpu {

constexpr size_t STACK_COUNT = 1024;
// Room for a sanitizer's report. The odd amount spreads the stacks over the cache's sets.
constexpr size_t STACK_BYTES = (256 << 10) + 5 * 64;

Stacks::Stacks() : span_{map_zeros(STACK_COUNT * STACK_BYTES), STACK_COUNT * STACK_BYTES} {
  for (size_t i = 1; i <= STACK_COUNT; i++) free_.push_back(span_.base + i * STACK_BYTES);
}

uintptr_t Stacks::take() {
  const uintptr_t top = free_.back();
  free_.pop_back();
  return top;
}

void* new_fiber(uintptr_t stack_top, void (*start)()) {
  struct Frame {
    uintptr_t saved_registers[6];
    void (*resume_at)();
    uintptr_t return_address;  // Null, which ends a backtrace.
  };
  Frame* frame = reinterpret_cast<Frame*>(stack_top) - 1;
  *frame = {{}, start, 0};
  return frame;
}

}  // namespace vgpu
