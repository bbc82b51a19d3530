// The copy engines.
#include <algorithm>
#include <vector>

#include "engine.h"
#include "memory.h"
#include "signals.h"

using namespace vgpu;

namespace {

class Copy : public Source {
 public:
  Copy(std::vector<hsa_signal_t> after, hsa_signal_t completion, std::function<void()> work)
      : after_(std::move(after)), completion_(completion), work_(std::move(work)) {}

  bool ready() override {
    const auto is_done = [](hsa_signal_t signal) { return Signal::from(signal).value == 0; };
    after_.erase(std::remove_if(after_.begin(), after_.end(), is_done), after_.end());
    return after_.empty();
  }

  hsa_signal_t run() override {
    work_();
    closed = true;
    return completion_;
  }

 private:
  std::vector<hsa_signal_t> after_;
  hsa_signal_t completion_;
  std::function<void()> work_;
};

hsa_status_t enqueue(uint32_t count, const hsa_signal_t* after, hsa_signal_t completion,
                     std::function<void()> work) {
  add_source(
      std::make_shared<Copy>(std::vector(after, after + count), completion, std::move(work)));
  return HSA_STATUS_SUCCESS;
}

uintptr_t row_address(const hsa_pitched_ptr_t& image, hsa_dim3_t origin, size_t y, size_t z) {
  return reinterpret_cast<uintptr_t>(image.base) + origin.x + (origin.y + y) * image.pitch +
         (origin.z + z) * image.slice;
}

}  // namespace

hsa_status_t hsa_memory_copy(void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy(void* to, hsa_agent_t, const void* from, hsa_agent_t,
                                       size_t bytes, uint32_t count, const hsa_signal_t* after,
                                       hsa_signal_t completion) {
  return enqueue(count, after, completion, [=] {
    copy_bytes(reinterpret_cast<uintptr_t>(to), reinterpret_cast<uintptr_t>(from), bytes);
  });
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void* to, hsa_agent_t to_agent, const void* from,
                                                 hsa_agent_t from_agent, size_t bytes,
                                                 uint32_t count, const hsa_signal_t* after,
                                                 hsa_signal_t completion, hsa_amd_sdma_engine_id_t,
                                                 bool) {
  return hsa_amd_memory_async_copy(to, to_agent, from, from_agent, bytes, count, after, completion);
}

hsa_status_t hsa_amd_memory_async_copy_rect(const hsa_pitched_ptr_t* to,
                                            const hsa_dim3_t* to_origin,
                                            const hsa_pitched_ptr_t* from,
                                            const hsa_dim3_t* from_origin, const hsa_dim3_t* extent,
                                            hsa_agent_t, hsa_amd_copy_direction_t, uint32_t count,
                                            const hsa_signal_t* after, hsa_signal_t completion) {
  auto work = [to = *to, to_origin = *to_origin, from = *from, from_origin = *from_origin,
               extent = *extent] {
    for (size_t z = 0; z < extent.z; z++) {
      for (size_t y = 0; y < extent.y; y++) {
        copy_bytes(row_address(to, to_origin, y, z), row_address(from, from_origin, y, z),
                   extent.x);
      }
    }
  };
  return enqueue(count, after, completion, work);
}

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t, hsa_agent_t, uint32_t* free_engines) {
  return answer<uint32_t>(free_engines, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}

// New in ROCm 7, and so not in the headers. No engine is preferred.
extern "C" hsa_status_t hsa_amd_memory_get_preferred_copy_engine(hsa_agent_t, hsa_agent_t,
                                                                 uint32_t* engines) {
  return answer<uint32_t>(engines, 0);
}

// Managed memory never moves.
hsa_status_t hsa_amd_svm_prefetch_async(void*, size_t, hsa_agent_t, uint32_t count,
                                        const hsa_signal_t* after, hsa_signal_t completion) {
  return enqueue(count, after, completion, [] {});
}
