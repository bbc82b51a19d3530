#include "access.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "fault.h"
#include "memory.h"
#include "settings.h"
#include "simt.h"

extern "C" void __asan_loadN(uintptr_t address, size_t bytes);
extern "C" void __asan_storeN(uintptr_t address, size_t bytes);

namespace vgpu {
namespace {

constexpr size_t MOST_MIRRORED = 64 << 20;

enum class Access { Load, Store };

// The part of one page that is registered, and what it held when it was copied in.
struct Mirror {
  uintptr_t base, host;
  std::vector<char> original;
};

// Only the engine's thread comes here.
hsa_agent_t gpu;
Span module, stacks, dynamic_shared;
std::array<Span, 512> allowed;  // Ranges that have passed the check, by page number.
auto& mirrors = *new std::unordered_map<uintptr_t, Mirror>;
auto& cached = *new std::unordered_map<uintptr_t, Mirror>;  // Left by kernels that have ended.
Span widest_store;                                          // The last of its width.

bool holds(Span span, uintptr_t address, size_t bytes) {
  return address - span.base < span.bytes && bytes <= span.bytes - (address - span.base);
}

Span& allowed_near(uintptr_t address) { return allowed[address / PAGE % allowed.size()]; }

// Writes no byte that the kernel left alone: the host, or another process, may be using it.
void copy_back(const Mirror& mirror) {
  const size_t bytes = mirror.original.size();
  if (!find_region(mirror.base)) fault("memory was unregistered while a kernel was using it");
  const char *now = reinterpret_cast<const char*>(mirror.base), *before = mirror.original.data();
  if (std::memcmp(now, before, bytes) == 0) return;
  char* host = reinterpret_cast<char*>(mirror.host);
  for (size_t i = 0; i < bytes; i++) {
    if (now[i] != before[i]) host[i] = now[i];
  }
}

Span mirror_page(const Region& region, uintptr_t page) {
  const uintptr_t base = std::max(page, region.base);
  const size_t bytes = std::min(page + PAGE, region.base + region.bytes) - base;
  if (auto left = cached.extract(page)) copy_back(left.mapped());
  if (mirrors.count(page) == 0) {
    const uintptr_t host = region.host + (base - region.base);
    const char* contents = reinterpret_cast<const char*>(host);
    const Mirror& mirror = mirrors[page] = {base, host, {contents, contents + bytes}};
    std::memcpy(reinterpret_cast<char*>(base), mirror.original.data(), bytes);
  }
  return {base, bytes};
}

__attribute__((noinline)) void check_slowly(Access access, uintptr_t address, size_t bytes) {
  if (bytes == 0) return;
  if (address - dynamic_shared.base <= dynamic_shared.bytes + PAGE) {
    fault("%s overruns its %zu bytes of dynamic shared memory", current_thread().c_str(),
          dynamic_shared.bytes);
  }
  const auto region = find_region(address);
  if (!region || !region->holds(address, bytes) || !region->visible_to(gpu)) {
    fault("%s, on GPU %lu, cannot %s %zu bytes at %#lx: %s", current_thread().c_str(),
          gpu.handle - gpu_agent(0).handle, access == Access::Load ? "read" : "write", bytes,
          address, explain_address(address).c_str());
  }
  if (region->host == region->base) {
    open_for_work(*region);
    allowed_near(address) = {region->base, region->bytes};
    return;
  }
  for (uintptr_t page = address - address % PAGE; page < address + bytes; page += PAGE) {
    allowed_near(page) = mirror_page(*region, page);
  }
}

inline void check(Access access, uintptr_t address, size_t bytes) {
  if (!holds(allowed_near(address), address, bytes)) {
    if (holds(stacks, address, bytes) || holds(module, address, bytes)) {
      return access == Access::Load ? __asan_loadN(address, bytes) : __asan_storeN(address, bytes);
    }
    if (holds(dynamic_shared, address, bytes)) return;
    check_slowly(access, address, bytes);
  }
  if (access == Access::Store && bytes >= widest_store.bytes) widest_store = {address, bytes};
}

}  // namespace

void begin_accesses(hsa_agent_t on_gpu, Span in_module, Span on_stacks, Span in_shared) {
  gpu = on_gpu;
  module = in_module;
  stacks = on_stacks;
  dynamic_shared = in_shared;
}

void end_accesses() {
  if (settings().caches_registered && cached.size() * PAGE < MOST_MIRRORED) cached.merge(mirrors);
  for (const auto& [page, mirror] : mirrors) copy_back(mirror);
  if (!mirrors.empty()) mirrors = {};
  allowed = {};
  widest_store = {};
}

void write_back_caches() {
  if (cached.empty()) return;
  const auto held = hold_regions();
  for (const auto& [page, mirror] : cached) {
    if (find_region(mirror.base)) copy_back(mirror);
  }
  cached = {};
}

void spoil_a_store() {
  if (widest_store.bytes) *reinterpret_cast<char*>(widest_store.base) ^= 1;
}

void limit_mirrors() {
  if (mirrors.size() * PAGE > MOST_MIRRORED) end_accesses();
}

}  // namespace vgpu

// The linker sends a kernel's calls of `name` to `__wrap_name`.
extern "C" {
using namespace vgpu;

#define WRAP_WIDTH(BYTES)                                                                    \
  void __wrap___asan_load##BYTES(uintptr_t address) { check(Access::Load, address, BYTES); } \
  void __wrap___asan_store##BYTES(uintptr_t address) { check(Access::Store, address, BYTES); }
WRAP_WIDTH(1)
WRAP_WIDTH(2)
WRAP_WIDTH(4)
WRAP_WIDTH(8)
WRAP_WIDTH(16)

void __wrap___asan_loadN(uintptr_t address, size_t bytes) { check(Access::Load, address, bytes); }
void __wrap___asan_storeN(uintptr_t address, size_t bytes) { check(Access::Store, address, bytes); }

void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  check(Access::Load, reinterpret_cast<uintptr_t>(from), bytes);
  check(Access::Store, reinterpret_cast<uintptr_t>(to), bytes);
  return std::memmove(to, from, bytes);
}

void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  return __wrap_memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int value, size_t bytes) {
  check(Access::Store, reinterpret_cast<uintptr_t>(to), bytes);
  return std::memset(to, value, bytes);
}
}
