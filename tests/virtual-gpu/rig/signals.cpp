#include "signals.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <thread>

#include "agents.h"
#include "control.h"

namespace vgpu {

Activity& activity() {
  static Activity& activity = *new Activity;
  return activity;
}

uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool satisfies(hsa_signal_value_t value, hsa_signal_condition_t condition,
               hsa_signal_value_t bound) {
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == bound;
    case HSA_SIGNAL_CONDITION_NE: return value != bound;
    case HSA_SIGNAL_CONDITION_LT: return value < bound;
    default: return value >= bound;
  }
}

namespace {

std::atomic<uint64_t> live_signals;

struct Handler {
  Signal* signal;
  hsa_signal_condition_t condition;
  hsa_signal_value_t bound;
  hsa_amd_signal_handler call;
  void* data;

  bool is_due() const { return satisfies(signal->value, condition, bound); }
};

bool is_handling;  // Guarded by the lock of `activity()`.

// Handlers have a thread of their own, as in ROCr: they may wait for the GPU.
[[noreturn]] void run_handlers(std::list<Handler>* handlers) {
  std::unique_lock lock(activity().mutex);
  for (;;) {
    const auto due =
        std::find_if(handlers->begin(), handlers->end(), std::mem_fn(&Handler::is_due));
    if (due == handlers->end()) {
      activity().changed.wait(lock);
      continue;
    }
    const Handler handler = *due;
    const hsa_signal_value_t value = handler.signal->value;
    handlers->erase(due);
    is_handling = true;
    lock.unlock();
    const bool again = handler.call(value, handler.data);
    lock.lock();
    if (again) handlers->push_back(handler);
    is_handling = false;
    activity().changed.notify_all();
  }
}

std::list<Handler>& handlers() {
  static auto* handlers = [] {
    auto* list = new std::list<Handler>;
    std::thread(run_handlers, list).detach();
    return list;
  }();
  return *handlers;
}

}  // namespace
}  // namespace vgpu

using namespace vgpu;

void vgpu_wait_for_handlers() {
  const std::list<Handler>& list = handlers();
  std::unique_lock lock(activity().mutex);
  activity().changed.wait(lock, [&] {
    return !is_handling && std::none_of(list.begin(), list.end(), std::mem_fn(&Handler::is_due));
  });
}

uint64_t vgpu_live_signals() { return live_signals; }

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*,
                               hsa_signal_t* signal) {
  live_signals++;
  return answer(signal, (new Signal{value})->handle());
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*, uint64_t,
                                   hsa_signal_t* signal) {
  return hsa_signal_create(value, 0, nullptr, signal);
}

// The memory stays, since a handler or another queue's barrier may still look at it.
hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  if (!signal.handle) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  live_signals--;
  return HSA_STATUS_SUCCESS;
}

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t signal) {
  return Signal::from(signal).value;
}

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value) {
  Signal& signal = Signal::from(handle);
  activity().publish([&] {
    signal.value = value;
    if (signal.on_store) signal.on_store(value);
  });
}

void hsa_signal_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_store_screlease(signal, value);
}

void hsa_signal_silent_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  Signal::from(signal).value = value;
}

void hsa_signal_add_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  activity().publish([&] { Signal::from(signal).value += value; });
}

void hsa_signal_subtract_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_add_relaxed(signal, -value);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t bound, uint64_t timeout,
                                             hsa_wait_state_t) {
  hsa_signal_value_t seen;
  const auto satisfied = [&] {
    seen = Signal::from(signal).value;
    return satisfies(seen, condition, bound);
  };
  constexpr uint64_t FOREVER = uint64_t{1} << 60;  // Any more would overflow the clock.
  std::unique_lock lock(activity().mutex);
  activity().changed.wait_for(lock, std::chrono::nanoseconds(std::min(timeout, FOREVER)),
                              satisfied);
  return seen;
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition,
                                          hsa_signal_value_t bound, hsa_amd_signal_handler call,
                                          void* data) {
  std::list<Handler>& list = handlers();
  activity().publish(
      [&] { list.push_back({&Signal::from(signal), condition, bound, call, data}); });
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t, hsa_signal_t signal,
                                                 hsa_amd_profiling_dispatch_time_t* time) {
  *time = {Signal::from(signal).started, Signal::from(signal).ended};
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal,
                                                   hsa_amd_profiling_async_copy_time_t* time) {
  *time = {Signal::from(signal).started, Signal::from(signal).ended};
  return HSA_STATUS_SUCCESS;
}

// Work is always timed.
hsa_status_t hsa_amd_profiling_async_copy_enable(bool) { return HSA_STATUS_SUCCESS; }
hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t*, int) {
  return HSA_STATUS_SUCCESS;
}
