// The table of all memory that a GPU can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "agents.h"

namespace vgpu {

constexpr size_t PAGE = 4096;

struct Region {
  enum Kind { Device, Pinned, Managed, Registered, Code };

  Kind kind;
  uintptr_t base;  // As a GPU sees it.
  size_t bytes;
  uintptr_t host;  // Where the contents are: `base`, but for memory registered at another address.
  Pool pool;

  bool holds(uintptr_t address, size_t count) const {
    return address - base < bytes && count <= bytes - (address - base);
  }
  bool visible_to(hsa_agent_t gpu) const {
    return is_cpu(pool.owner) || pool.owner.handle == gpu.handle;
  }
};

// While it lives, no region comes or goes.
std::unique_lock<std::recursive_mutex> hold_regions();

std::optional<Region> find_region(uintptr_t address);

// Says why `address` is of no use to a GPU.
std::string explain_address(uintptr_t address);

// Small allocations of device memory are closed, so that the host crashes on them as it would on a
// real GPU's, but for the time that one piece of work needs them. Only for the engine's thread.
void open_for_work(const Region& region);
void close_after_work();

// The bytes behind a range that a copy or fill names. Faults unless it lies in one region.
char* contents(uintptr_t address, size_t bytes);

inline void copy_bytes(uintptr_t to, uintptr_t from, size_t bytes) {
  std::memmove(contents(to, bytes), contents(from, bytes), bytes);
}

// Garbage-filled memory, at an address that has never been used and never will be again.
char* allocate(Region::Kind kind, Pool pool, size_t bytes);
bool release(void* base);

uint64_t free_bytes(hsa_agent_t owner);

}  // namespace vgpu
