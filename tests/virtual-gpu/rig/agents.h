// The handles of the machine's agents and memory pools.
#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <cstdint>
#include <cstring>

namespace vgpu {

constexpr hsa_agent_t CPU{1};
// Stands where HSA leaves an owner undefined. Any question about it is a fault.
constexpr hsa_agent_t NO_OWNER{0xdead};

constexpr hsa_agent_t gpu_agent(uint32_t index) { return {2 + index}; }
constexpr bool is_cpu(hsa_agent_t agent) { return agent.handle == CPU.handle; }

enum class PoolKind : uint8_t { Fine, Kernarg, Coarse, Group };

constexpr uint64_t POOL_BYTES = uint64_t{64} << 30;

struct Pool {
  hsa_agent_t owner;
  PoolKind kind;

  static Pool from(hsa_amd_memory_pool_t pool) {
    return {{pool.handle >> 8}, static_cast<PoolKind>(pool.handle & 0xff)};
  }
  hsa_amd_memory_pool_t handle() const { return {owner.handle << 8 | static_cast<uint8_t>(kind)}; }
  uint32_t global_flags() const;
};

// Answers one of HSA's `get_info` calls, whose result has a type that only the attribute knows.
template <class T>
hsa_status_t answer(void* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
  return HSA_STATUS_SUCCESS;
}

}  // namespace vgpu
