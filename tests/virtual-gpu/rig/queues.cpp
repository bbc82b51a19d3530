// The rings of packets through which HIP launches kernels and orders streams.
#include <algorithm>
#include <vector>

#include "access.h"
#include "agents.h"
#include "control.h"
#include "engine.h"
#include "fault.h"
#include "loader.h"
#include "signals.h"

using namespace vgpu;

namespace {

union alignas(64) Packet {
  uint16_t header;
  hsa_kernel_dispatch_packet_t dispatch;
  hsa_barrier_and_packet_t barrier;
  hsa_amd_barrier_value_packet_t barrier_value;

  uint16_t load_header() const { return __atomic_load_n(&header, __ATOMIC_ACQUIRE); }
  uint8_t type() const { return load_header() >> HSA_PACKET_HEADER_TYPE; }
  uint8_t release_scope() const {
    return load_header() >> HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE & 3;
  }
};

thread_local uint64_t packets_submitted, last_release_scope;

class Queue : public Source {
 public:
  // What HIP holds: the public description, from which the queue is found again.
  struct Handle {
    hsa_queue_t description;
    Queue* queue;
  } handle{{}, this};
  std::atomic<uint64_t> write_index{0}, read_index{0};

  Queue(hsa_agent_t gpu, uint32_t size) : gpu_(gpu), ring_(size, Packet{HSA_PACKET_TYPE_INVALID}) {
    doorbell_.on_store = [this](uint64_t index) {
      submitted_ = std::max(submitted_, index + 1);
      packets_submitted++;
      last_release_scope = at(index).release_scope();
    };
    handle.description.base_address = ring_.data();
    handle.description.size = size;
    handle.description.doorbell_signal = doorbell_.handle();
  }

  static Queue& from(const hsa_queue_t* description) {
    return *reinterpret_cast<const Handle*>(description)->queue;
  }

  bool ready() override {
    if (read_index >= submitted_) return false;
    const Packet& packet = at(read_index);
    switch (packet.type()) {
      case HSA_PACKET_TYPE_INVALID: return false;
      case HSA_PACKET_TYPE_KERNEL_DISPATCH: return true;
      case HSA_PACKET_TYPE_BARRIER_AND:
        return std::all_of(
            std::begin(packet.barrier.dep_signal), std::end(packet.barrier.dep_signal),
            [](hsa_signal_t signal) { return !signal.handle || Signal::from(signal).value == 0; });
      case HSA_PACKET_TYPE_VENDOR_SPECIFIC: {
        const auto& barrier = packet.barrier_value;
        return !barrier.signal.handle ||
               satisfies(Signal::from(barrier.signal).value & barrier.mask,
                         static_cast<hsa_signal_condition_t>(barrier.cond), barrier.value);
      }
      default: fault("packets of type %d are not modelled", packet.type());
    }
  }

  hsa_signal_t run() override {
    Packet& packet = at(read_index);
    if (packet.type() == HSA_PACKET_TYPE_KERNEL_DISPATCH) dispatch(gpu_, packet.dispatch);
    if (packet.release_scope() == HSA_FENCE_SCOPE_SYSTEM) write_back_caches();
    const hsa_signal_t completion = packet.dispatch.completion_signal;  // Where all types have it.
    // The scopes stay, for a thread that has yet to ring for this packet.
    const uint16_t spent = (packet.header & 0xff00) | HSA_PACKET_TYPE_INVALID;
    __atomic_store_n(&packet.header, spent, __ATOMIC_RELEASE);
    read_index++;
    return completion;
  }

 private:
  Packet& at(uint64_t index) { return ring_[index % ring_.size()]; }

  hsa_agent_t gpu_;
  std::vector<Packet> ring_;
  Signal doorbell_{-1};
  uint64_t submitted_ = 0;
};

}  // namespace

uint64_t vgpu_packets_submitted() { return packets_submitted; }
uint64_t vgpu_last_release_scope() { return last_release_scope; }

hsa_status_t hsa_queue_create(hsa_agent_t gpu, uint32_t size, hsa_queue_type32_t,
                              void (*)(hsa_status_t, hsa_queue_t*, void*), void*, uint32_t,
                              uint32_t, hsa_queue_t** description) {
  const auto queue = std::make_shared<Queue>(gpu, size);
  add_source(queue);
  return answer(description, &queue->handle.description);
}

hsa_status_t hsa_queue_destroy(hsa_queue_t* queue) {
  activity().publish([&] { Queue::from(queue).closed = true; });
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_queue_set_priority(hsa_queue_t*, hsa_amd_queue_priority_t) {
  return HSA_STATUS_SUCCESS;
}

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, uint64_t count) {
  return Queue::from(queue).write_index.fetch_add(count);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) {
  return Queue::from(queue).write_index;
}

uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) {
  return Queue::from(queue).read_index;
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) {
  return Queue::from(queue).read_index;
}
