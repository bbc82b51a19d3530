// A lane runs alone until it needs the others, and a wave runs alone until it reaches a barrier.
// No GPU promises more, so code that counts on lanes or waves keeping in step goes wrong here.
#include "simt.h"

#include <algorithm>
#include <array>

#include "access.h"
#include "fault.h"
#include "fiber.h"
#include "random.h"
#include "settings.h"

// Where every `extern __shared__` array starts. It has room for any GPU's.
extern "C" {
alignas(256) char vgpu_dynamic_shared[256 << 10];
}

namespace vgpu {
namespace {

enum class State : uint8_t {
  Unstarted,
  Runnable,
  AtBallot,
  AtShuffle,
  AtWaveSync,
  AtBarrier,
  Done
};

const char* describe(State state) {
  switch (state) {
    case State::AtBallot: return "is at a ballot";
    case State::AtShuffle: return "is at a shuffle";
    case State::AtWaveSync: return "is at a wave barrier";
    case State::AtBarrier: return "is at __syncthreads";
    default: return "has returned";
  }
}

constexpr uint64_t GARBAGE = 0xa5c3'96e1'd7b4'8f9d;

struct Thread {
  State state;
  uint32_t source_lane;
  uint64_t given, received;  // At a ballot, shuffle or barrier.
  uintptr_t stack;
  void* fiber;
};

// The block that is running. Only the engine's thread comes here.
struct Block {
  const Launch* launch;
  uint32_t index, thread_index;
  std::array<Thread, 1024> threads;
  std::vector<uint32_t> wave_order, lane_order;
  Random random{0};
  Stacks stacks;
  void* scheduler;
};

Block* block;

uint64_t wait(State state, uint64_t given = 0) {
  Thread& thread = block->threads[block->thread_index];
  thread.state = state;
  thread.given = given;
  switch_fiber(&thread.fiber, block->scheduler);
  return thread.received;
}

void thread_main() {
  block->launch->entry(block->launch->arguments);
  wait(State::Done);
}

void step(uint32_t index) {
  Thread& thread = block->threads[index];
  if (thread.state == State::Unstarted) {
    thread.stack = block->stacks.take();
    thread.fiber = new_fiber(thread.stack, thread_main);
  } else if (thread.state != State::Runnable) {
    return;
  }
  block->thread_index = index;
  switch_fiber(&block->scheduler, thread.fiber);
  if (thread.state == State::Done) block->stacks.give_back(thread.stack);
}

// Completes the ballot, shuffle or wave barrier at which `leader` waits.
void exchange(Thread* lanes, uint32_t count, const Thread& leader) {
  const State operation = leader.state;
  uint64_t ballot = 0;
  for (uint32_t lane = 0; lane < count; lane++) {
    if (lanes[lane].state != operation) {
      fault("%s: the wave diverges: lane %td %s, but lane %u %s", current_thread().c_str(),
            &leader - lanes, describe(operation), lane, describe(lanes[lane].state));
    }
    ballot |= (lanes[lane].given & 1) << lane;
  }
  for (Thread* lane = lanes; lane < lanes + count; lane++) {
    lane->state = State::Runnable;
    lane->received = operation == State::AtBallot ? ballot
                     : lane->source_lane < count  ? lanes[lane->source_lane].given
                                                  : GARBAGE;
  }
}

// Returns whether a lane only gave way, and has more to do before the next barrier.
bool run_wave(uint32_t wave) {
  const uint32_t first = wave * settings().wave;
  const uint32_t count = std::min(settings().wave, block->launch->block_threads - first);
  Thread *const lanes = &block->threads[first], *const end = lanes + count;
  block->random.permute(block->lane_order, count);
  for (;;) {
    for (uint32_t lane : block->lane_order) step(first + lane);
    const Thread* leader = nullptr;
    for (const Thread* lane = lanes; lane < end; lane++) {
      if (lane->state == State::Runnable) return true;
      if (lane->state != State::AtBarrier && lane->state != State::Done) leader = lane;
    }
    if (!leader) return false;
    exchange(lanes, count, *leader);
  }
}

// Returns false if all threads have returned instead.
bool pass_barrier() {
  Thread *const threads = block->threads.data(), *const end =
                                                     threads + block->launch->block_threads;
  uint64_t votes = 0;
  for (Thread* thread = threads; thread < end; thread++) votes += thread->given;
  bool any = false;
  for (Thread* thread = threads; thread < end; thread++) {
    if (thread->state != State::AtBarrier) continue;
    thread->state = State::Runnable;
    thread->received = votes;
    any = true;
  }
  return any;
}

// Not by memset, which ASan would check: a variable's size includes its red zone.
void fill_with_garbage(Span span) {
  asm volatile("rep stosb" : "+D"(span.base), "+c"(span.bytes) : "a"(GARBAGE) : "memory");
}

Span dynamic_shared(const Launch& launch) {
  return {reinterpret_cast<uintptr_t>(vgpu_dynamic_shared), launch.dynamic_shared_bytes};
}

void run_block() {
  const Launch& launch = *block->launch;
  for (Span variable : launch.module.shared) fill_with_garbage(variable);
  fill_with_garbage(dynamic_shared(launch));
  for (uint32_t i = 0; i < launch.block_threads; i++) block->threads[i].state = State::Unstarted;
  const uint32_t waves = (launch.block_threads + settings().wave - 1) / settings().wave;
  for (bool more = true; more;) {
    more = false;
    block->random.permute(block->wave_order, waves);
    for (uint32_t wave : block->wave_order) more |= run_wave(wave);
    more = more || pass_barrier();
  }
}

}  // namespace

void run_grid(const Launch& launch) {
  if (!block) block = new Block{};
  block->launch = &launch;
  block->random = Random(settings().seed);  // So that the order is the same in any company.
  std::vector<uint32_t> order;
  block->random.permute(order, launch.blocks);
  begin_accesses(launch.gpu, launch.module.image, block->stacks.span(), dynamic_shared(launch));
  for (uint32_t index : order) {
    block->index = index;
    run_block();
    limit_mirrors();
  }
  if (settings().faulty_kernel == launch.name) spoil_a_store();
  end_accesses();
}

std::string current_thread() {
  return std::string("kernel ") + block->launch->name + ", block " + std::to_string(block->index) +
         ", thread " + std::to_string(block->thread_index);
}

}  // namespace vgpu

// What device.h calls.
extern "C" {
using namespace vgpu;

uint32_t vgpu_thread_index() { return block->thread_index; }
uint32_t vgpu_block_index() { return block->index; }
uint32_t vgpu_block_threads() { return block->launch->block_threads; }
uint32_t vgpu_grid_blocks() { return block->launch->blocks; }

uint32_t vgpu_barrier(bool vote) { return wait(State::AtBarrier, vote); }
uint64_t vgpu_ballot(bool vote) { return wait(State::AtBallot, vote); }
void vgpu_wave_sync() { wait(State::AtWaveSync); }

uint64_t vgpu_shuffle(uint64_t value, uint32_t source_lane) {
  block->threads[block->thread_index].source_lane = source_lane;
  return wait(State::AtShuffle, value);
}

// Now and then lets other threads go first: races show, and a thread that spins holds nobody up.
void vgpu_give_way() {
  if (block->random.next() % 8 == 0) wait(State::Runnable);
}

void vgpu_trap(const char* reason) { fault("%s: %s", current_thread().c_str(), reason); }
}
