// The machine that HIP discovers: one CPU, some GPUs, and their memory pools.
#include "agents.h"

#include <hsa/hsa_ven_amd_loader.h>

#include <array>
#include <string>
#include <vector>

#include "fault.h"
#include "memory.h"
#include "settings.h"
#include "signals.h"

using namespace vgpu;

namespace {

constexpr int SCRATCH_LIMIT_MAX = 0xa116;  // New in ROCm 7, and so not in the headers.

std::string isa_name() {
  const std::string& architecture = settings().architecture;
  const bool has_features = settings().wave == 64;
  return "amdgcn-amd-amdhsa--" + architecture + (has_features ? ":sramecc+:xnack-" : "");
}

hsa_status_t answer_text(void* to, const std::string& text) {
  std::memcpy(to, text.c_str(), text.size() + 1);
  return HSA_STATUS_SUCCESS;
}

// From gfx10 on, HIP counts two compute units as one multiprocessor.
uint32_t compute_units() { return settings().multiprocessors * (settings().wave == 32 ? 2 : 1); }

}  // namespace

uint32_t Pool::global_flags() const {
  if (kind == PoolKind::Coarse) return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
  return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED |
         (kind == PoolKind::Kernarg ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT : 0);
}

hsa_status_t hsa_init() { return HSA_STATUS_SUCCESS; }
hsa_status_t hsa_shut_down() { return HSA_STATUS_SUCCESS; }

// A fault ends the process, so there is never an event to hear of.
hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t, void*) {
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_status_string(hsa_status_t, const char** text) {
  return answer<const char*>(text, "an error of the virtual GPU");
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* value) {
  switch (attribute) {
    case HSA_SYSTEM_INFO_TIMESTAMP: return answer(value, nanoseconds());
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: return answer<uint64_t>(value, 1'000'000'000);
    case HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED: return answer(value, true);
    case HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT:
    case HSA_AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED: return answer(value, false);
    default: fault("system attribute %#x is not modelled", attribute);
  }
}

hsa_status_t hsa_system_extension_supported(uint16_t, uint16_t, uint16_t, bool* supported) {
  return answer(supported, false);
}

hsa_status_t hsa_agent_extension_supported(uint16_t, hsa_agent_t, uint16_t, uint16_t,
                                           bool* supported) {
  return answer(supported, false);
}

hsa_status_t hsa_system_get_major_extension_table(uint16_t extension, uint16_t, size_t bytes,
                                                  void* table) {
  if (extension != HSA_EXTENSION_AMD_LOADER) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  std::memset(table, 0, bytes);
  static_cast<hsa_ven_amd_loader_1_00_pfn_t*>(table)->hsa_ven_amd_loader_query_host_address =
      [](const void* on_device, const void** on_host) { return answer(on_host, on_device); };
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* data) {
  hsa_status_t status = visit(CPU, data);
  for (uint32_t i = 0; i < settings().gpus && status == HSA_STATUS_SUCCESS; i++) {
    status = visit(gpu_agent(i), data);
  }
  return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* value) {
  if (agent.handle - CPU.handle > settings().gpus) {
    fault("a question about the owner of memory that has none (agent %#lx)", agent.handle);
  }
  const uint32_t node = agent.handle - CPU.handle;
  static uint32_t flush_registers[2];
  switch (static_cast<int>(attribute)) {
    case HSA_AGENT_INFO_DEVICE:
      return answer(value, is_cpu(agent) ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NAME: return answer_text(value, settings().architecture);
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return answer_text(value, "Virtual GPU");
    case HSA_AMD_AGENT_INFO_UUID:
      return answer_text(value, "GPU-" + std::to_string(1'000'000'000'000'000 + node));
    case HSA_AGENT_INFO_NODE:
    case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID:
    case HSA_AMD_AGENT_INFO_DRIVER_UID: return answer(value, node);
    case HSA_AMD_AGENT_INFO_BDFID: return answer(value, node << 8);
    case HSA_AMD_AGENT_INFO_NEAREST_CPU: return answer(value, CPU);
    case HSA_AGENT_INFO_ISA: return answer(value, hsa_isa_t{1});
    case HSA_AGENT_INFO_PROFILE: return answer(value, HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR: return answer<uint16_t>(value, 1);

    case HSA_AGENT_INFO_WAVEFRONT_SIZE: return answer(value, settings().wave);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT: return answer(value, compute_units());
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: return answer<uint32_t>(value, 1024);
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
      return answer(value, std::array<uint16_t, 3>{1024, 1024, 1024});
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: return answer<uint32_t>(value, 32);
    case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: return answer<uint32_t>(value, 4);
    case HSA_AMD_AGENT_INFO_NUM_SHADER_ENGINES:
    case HSA_AMD_AGENT_INFO_NUM_SHADER_ARRAYS_PER_SE:
    case HSA_AMD_AGENT_INFO_NUM_XCC: return answer<uint32_t>(value, 1);
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG: return answer<uint32_t>(value, 2);
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: return answer<uint32_t>(value, 1 << 17);
    case SCRATCH_LIMIT_MAX: return answer<uint64_t>(value, 1 << 30);

    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: return answer(value, free_bytes(agent));
    case HSA_AGENT_INFO_CACHE_SIZE:
      return answer(value, std::array<uint32_t, 4>{32 << 10, 4 << 20, 0, 0});
    case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: return answer<uint32_t>(value, 128);
    case HSA_AMD_AGENT_INFO_MEMORY_WIDTH: return answer<uint32_t>(value, 4096);
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY: return answer<uint32_t>(value, 1000);
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY: return answer<uint64_t>(value, 100'000'000);
    case HSA_AMD_AGENT_INFO_HDP_FLUSH:
      return answer(value, hsa_amd_hdp_flush_t{&flush_registers[0], &flush_registers[1]});

    case HSA_AGENT_INFO_EXTENSIONS: return answer(value, std::array<uint8_t, 128>{});  // No images.
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES:
    case HSA_AMD_AGENT_INFO_AQL_EXTENSIONS: return answer(value, std::array<uint8_t, 8>{});
    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS: return answer(value, false);
    case HSA_AMD_AGENT_INFO_CHIP_ID:
    case HSA_AMD_AGENT_INFO_DOMAIN:
    case HSA_AMD_AGENT_INFO_ASIC_REVISION:
    case HSA_AMD_AGENT_INFO_UCODE_VERSION:
    case HSA_AMD_AGENT_INFO_SDMA_UCODE_VERSION:
    case HSA_AMD_AGENT_INFO_NUM_SDMA_XGMI_ENG:
    case HSA_AMD_AGENT_INFO_IOMMU_SUPPORT: return answer<uint32_t>(value, 0);
    default: fault("agent attribute %#x is not modelled", attribute);
  }
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t, hsa_status_t (*visit)(hsa_isa_t, void*),
                                    void* data) {
  return visit({1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t, hsa_isa_info_t attribute, void* value) {
  switch (attribute) {
    case HSA_ISA_INFO_NAME_LENGTH: return answer<uint32_t>(value, isa_name().size() + 1);
    case HSA_ISA_INFO_NAME: return answer_text(value, isa_name());
    default: fault("ISA attribute %#x is not modelled", attribute);
  }
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                                hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*),
                                                void* data) {
  const auto kinds = is_cpu(agent)
                         ? std::vector{PoolKind::Fine, PoolKind::Kernarg, PoolKind::Coarse}
                         : std::vector{PoolKind::Coarse, PoolKind::Group};
  for (PoolKind kind : kinds) {
    if (hsa_status_t status = visit(Pool{agent, kind}.handle(), data)) return status;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t handle,
                                          hsa_amd_memory_pool_info_t attribute, void* value) {
  const Pool pool = Pool::from(handle);
  const bool group = pool.kind == PoolKind::Group;
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return answer(value, group ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: return answer(value, pool.global_flags());
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: return answer<size_t>(value, group ? 64 << 10 : POOL_BYTES);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE:
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_REC_GRANULE:
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT: return answer(value, PAGE);
    default: fault("memory pool attribute %#x is not modelled", attribute);
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t handle,
                                                hsa_amd_agent_memory_pool_info_t attribute,
                                                void* value) {
  const hsa_agent_t owner = Pool::from(handle).owner;
  switch (attribute) {
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS:
      // A GPU's memory is its own: neither the CPU nor a peer can map it.
      return answer(value, is_cpu(owner) || owner.handle == agent.handle
                               ? HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT
                               : HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS: return answer<uint32_t>(value, 1);
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO: {
      hsa_amd_memory_pool_link_info_t link{};
      link.link_type = HSA_AMD_LINK_INFO_TYPE_PCIE;
      link.atomic_support_32bit = link.atomic_support_64bit = true;
      link.numa_distance = 20;
      return answer(value, link);
    }
    default: fault("agent memory pool attribute %#x is not modelled", attribute);
  }
}

hsa_status_t hsa_amd_coherency_set_type(hsa_agent_t, hsa_amd_coherency_type_t) {
  return HSA_STATUS_SUCCESS;
}
