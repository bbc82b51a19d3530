#include "engine.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "control.h"
#include "memory.h"
#include "random.h"
#include "settings.h"
#include "signals.h"

namespace vgpu {
namespace {

using Sources = std::vector<std::shared_ptr<Source>>;

uint32_t pauses;  // Guarded by the lock of `activity()`.

// Picks at random among the work that may start, so that a missing dependency shows.
std::shared_ptr<Source> pick(Sources& sources, Random& random) {
  const auto is_closed = [](const auto& source) { return source->closed; };
  sources.erase(std::remove_if(sources.begin(), sources.end(), is_closed), sources.end());
  if (pauses > 0) return nullptr;
  const size_t first = random.below(sources.size());
  for (size_t i = 0; i < sources.size(); i++) {
    const auto& source = sources[(first + i) % sources.size()];
    if (source->ready()) return source;
  }
  return nullptr;
}

[[noreturn]] void run_engine(Sources* sources) {
  Random random(settings().seed);
  for (;;) {
    std::shared_ptr<Source> source;
    {
      std::unique_lock lock(activity().mutex);
      activity().changed.wait(lock, [&] { return (source = pick(*sources, random)) != nullptr; });
    }
    const uint64_t started = nanoseconds();
    const hsa_signal_t completion = source->run();
    close_after_work();
    if (!completion.handle) continue;
    activity().publish([&] {
      Signal& signal = Signal::from(completion);
      signal.started = started;
      signal.ended = nanoseconds();
      signal.value--;
    });
  }
}

}  // namespace

void add_source(std::shared_ptr<Source> source) {
  static Sources* sources = [] {
    auto* list = new Sources;
    std::thread(run_engine, list).detach();
    return list;
  }();
  activity().publish([&] { sources->push_back(std::move(source)); });
}

}  // namespace vgpu

void vgpu_pause() {
  vgpu::activity().publish([] { vgpu::pauses++; });
}

void vgpu_resume() {
  vgpu::activity().publish([] { vgpu::pauses--; });
}
