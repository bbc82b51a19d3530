// HSA's signals, and the one lock under which anybody waits for anything.
#pragma once

#include <hsa/hsa.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>

namespace vgpu {

struct Signal {
  std::atomic<hsa_signal_value_t> value;
  uint64_t started = 0, ended = 0;  // Of the work that it last completed.
  // Set on a doorbell. Called under the lock, on the thread that rings.
  std::function<void(hsa_signal_value_t)> on_store{};

  static Signal& from(hsa_signal_t signal) { return *reinterpret_cast<Signal*>(signal.handle); }
  hsa_signal_t handle() { return {reinterpret_cast<uint64_t>(this)}; }
};

// Notified whenever a signal or a queue changes, so that nothing has to poll.
struct Activity {
  std::mutex mutex;
  std::condition_variable changed;

  template <class Change>
  void publish(Change change) {
    {
      std::lock_guard lock(mutex);
      change();
    }
    changed.notify_all();
  }
};

Activity& activity();
uint64_t nanoseconds();
bool satisfies(hsa_signal_value_t value, hsa_signal_condition_t condition,
               hsa_signal_value_t bound);

}  // namespace vgpu
