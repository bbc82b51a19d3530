#include "memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "access.h"
#include "control.h"
#include "fault.h"
#include "ledger.h"
#include "pages.h"
#include "settings.h"

namespace vgpu {
namespace {

// HIP locks a range once for each GPU, and unlocks it by its host address alone.
struct Registration {
  uint32_t locks = 0;
  std::vector<Region> views;
};

struct Table {
  std::recursive_mutex mutex;
  std::map<uintptr_t, Region> regions;              // By device address.
  std::map<uintptr_t, Registration> registrations;  // By host address.
  std::map<uint64_t, uint64_t> used_bytes;          // By agent.
};

Table& table() {
  static Table& table = *new Table;
  return table;
}

std::atomic<uint64_t> managed_ranges;
std::atomic<uint64_t> allocations, allocation_to_fail, refused_from{UINT64_MAX}, refusals;
std::atomic<bool> registration_failed_last;
thread_local std::optional<bool> managed_is_reserved;

bool allocation_must_fail(size_t bytes, bool is_registration = false) {
  const uint64_t number = ++allocations;
  const bool is_too_large = bytes >= refused_from;
  refusals += is_too_large;
  const bool fails =
      is_too_large || number == allocation_to_fail || number == settings().fail_allocation;
  if (fails) registration_failed_last = is_registration;
  return fails;
}

// Opening and closing take time in proportion to the size.
bool is_kept_closed(const Region& region) {
  return region.kind == Region::Device && region.bytes <= 1 << 20;
}

auto& opened = *new std::map<uintptr_t, size_t>;

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

std::optional<Region> find_by_host_address(uintptr_t address, size_t bytes) {
  std::lock_guard lock(table().mutex);
  for (const auto& [host, registration] : table().registrations) {
    for (const Region& view : registration.views) {
      if (view.holds(view.base + (address - host), bytes)) return view;
    }
  }
  return std::nullopt;
}

uint64_t count_regions(Region::Kind kind) {
  std::lock_guard lock(table().mutex);
  uint64_t count = 0;
  for (const auto& [base, region] : table().regions) count += region.kind == kind;
  return count;
}

std::string describe(const Region& region) {
  static const char* const KINDS[] = {"device", "pinned", "managed", "registered", "module"};
  std::string text = std::to_string(region.bytes) + " bytes of " + KINDS[region.kind] + " memory";
  if (is_cpu(region.pool.owner)) return text;
  return text + " on GPU " + std::to_string(region.pool.owner.handle - gpu_agent(0).handle);
}

}  // namespace

std::unique_lock<std::recursive_mutex> hold_regions() { return std::unique_lock(table().mutex); }

std::optional<Region> find_region(uintptr_t address) {
  std::lock_guard lock(table().mutex);
  // Registrations at the host's own address may overlap, so they are not among the regions.
  auto found = settings().other_address ? std::nullopt : find_by_host_address(address, 1);
  const auto above = table().regions.upper_bound(address);
  if (above != table().regions.begin() && std::prev(above)->second.holds(address, 1)) {
    found = std::prev(above)->second;
  }
  return found;
}

std::string explain_address(uintptr_t address) {
  std::lock_guard lock(table().mutex);
  if (const auto region = find_region(address)) {
    return "it is at offset " + std::to_string(address - region->base) + " of " + describe(*region);
  }
  if (find_by_host_address(address, 1)) {
    return "it is the host's address of registered memory, which the device sees elsewhere";
  }
  for (const auto& [base, region] : table().regions) {
    if (base - address <= GUARD_BYTES) {
      return "it is " + std::to_string(base - address) + " bytes before " + describe(region);
    }
    if (const size_t past = address - (base + region.bytes); past < GUARD_BYTES) {
      return "it is " + std::to_string(past) + " bytes past the end of " + describe(region);
    }
  }
  return "it is in no live allocation: ordinary host memory, freed memory or a wild pointer";
}

void open_for_work(const Region& region) {
  if (is_kept_closed(region) && opened.emplace(region.base, region.bytes).second) {
    set_open(region.base, region.bytes, true);
  }
}

void close_after_work() {
  for (const auto& [base, bytes] : opened) set_open(base, bytes, false);
  opened.clear();
}

char* contents(uintptr_t address, size_t bytes) {
  write_back_caches();
  const auto region = find_region(address);
  if (region && region->holds(address, bytes)) {
    open_for_work(*region);
    return reinterpret_cast<char*>(region->host + (address - region->base));
  }
  // ROCr's copies also take locked memory by its host address.
  if (bytes == 0 || find_by_host_address(address, bytes)) return reinterpret_cast<char*>(address);
  fault("a copy or fill cannot reach %zu bytes at %#lx: %s", bytes, address,
        explain_address(address).c_str());
}

char* allocate(Region::Kind kind, Pool pool, size_t bytes) {
  std::lock_guard lock(table().mutex);
  if (bytes > free_bytes(pool.owner)) return nullptr;
  const uintptr_t base = kind == Region::Code ? map_zeros(bytes) : map_garbage(bytes);
  const Region& region = table().regions[base] = {kind, base, bytes, base, pool};
  if (is_kept_closed(region)) set_open(base, bytes, false);
  table().used_bytes[pool.owner.handle] += bytes;
  return reinterpret_cast<char*>(base);
}

bool release(void* base) {
  std::lock_guard lock(table().mutex);
  const auto entry = table().regions.extract(address_of(base));
  if (!entry) return false;
  const Region& region = entry.mapped();
  table().used_bytes[region.pool.owner.handle] -= region.bytes;
  retire(region.base, region.bytes);
  return true;
}

uint64_t free_bytes(hsa_agent_t owner) {
  std::lock_guard lock(table().mutex);
  return POOL_BYTES - table().used_bytes[owner.handle];
}

}  // namespace vgpu

using namespace vgpu;

void vgpu_fail_allocation(uint64_t nth) { allocation_to_fail = allocations + nth; }
void vgpu_refuse_sizes_from(uint64_t bytes) { refused_from = bytes; }
uint64_t vgpu_refusals() { return refusals; }
bool vgpu_disarm() { return allocation_to_fail.exchange(0) <= allocations; }
bool vgpu_registration_failed_last() { return registration_failed_last; }
void vgpu_set_managed_is_reserved(bool reserved) { managed_is_reserved = reserved; }
uint64_t vgpu_live_device_allocations() { return count_regions(Region::Device); }
uint64_t vgpu_live_host_allocations() { return count_regions(Region::Pinned); }
uint64_t vgpu_live_managed_allocations() { return managed_ranges; }

uint64_t vgpu_live_registrations() {
  std::lock_guard lock(table().mutex);
  return table().registrations.size();
}

// ---- Allocation ---------------------------------------------------------------------------------

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t handle, size_t bytes, uint32_t,
                                          void** pointer) {
  if (bytes == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  const Pool pool = Pool::from(handle);
  const Region::Kind kind = is_cpu(pool.owner) ? Region::Pinned : Region::Device;
  *pointer = allocation_must_fail(bytes) ? nullptr : allocate(kind, pool, bytes);
  return *pointer ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

hsa_status_t hsa_amd_memory_pool_free(void* pointer) {
  return !pointer || release(pointer) ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_ALLOCATION;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t, const hsa_agent_t*, const uint32_t*,
                                         const void*) {
  return HSA_STATUS_SUCCESS;
}

// ---- Registration -------------------------------------------------------------------------------

hsa_status_t hsa_amd_memory_lock_to_pool(void* pointer, size_t bytes, hsa_agent_t*, int,
                                         hsa_amd_memory_pool_t pool, uint32_t, void** on_device) {
  const uintptr_t host = address_of(pointer);
  const size_t skew = host % PAGE;
  const bool is_mapped = msync(static_cast<char*>(pointer) - skew, skew + bytes, MS_ASYNC) == 0;
  if (bytes == 0 || !is_mapped) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (allocation_must_fail(bytes, true)) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;

  std::lock_guard lock(table().mutex);
  const bool is_new = table().registrations.count(host) == 0;
  if (is_new && !charge_registration(bytes)) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  Registration& registration = table().registrations[host];
  registration.locks++;
  if (registration.views.empty() || registration.views.back().bytes < bytes) {
    const uintptr_t base = settings().other_address ? map_zeros(skew + bytes) + skew : host;
    registration.views.push_back({Region::Registered, base, bytes, host, Pool::from(pool)});
    if (base != host) table().regions[base] = registration.views.back();
  }
  return answer(on_device, registration.views.back().base);
}

hsa_status_t hsa_amd_memory_unlock(void* pointer) {
  std::lock_guard lock(table().mutex);
  const auto entry = table().registrations.find(address_of(pointer));
  if (entry == table().registrations.end()) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (--entry->second.locks > 0) return HSA_STATUS_SUCCESS;
  refund_registration(entry->second.views.front().bytes);
  for (const Region& view : entry->second.views) {
    if (view.base == view.host) continue;
    table().regions.erase(view.base);
    retire(view.base - view.base % PAGE, view.base % PAGE + view.bytes);
  }
  table().registrations.erase(entry);
  return HSA_STATUS_SUCCESS;
}

// ---- Managed memory -----------------------------------------------------------------------------
// HIP maps it, by itself or from HIP 7 on through these two, and then opens it to the GPUs.

hsa_status_t hsa_amd_vmem_address_reserve_align(void** pointer, size_t bytes, uint64_t,
                                                uint64_t alignment, uint64_t) {
  alignment = std::max<uint64_t>(alignment, PAGE);
  return answer(pointer, (map_zeros(bytes + alignment) + alignment - 1) / alignment * alignment);
}

hsa_status_t hsa_amd_vmem_address_free(void* pointer, size_t bytes) {
  return munmap(pointer, bytes) == 0 ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_ALLOCATION;
}

hsa_status_t hsa_amd_svm_attributes_set(void* pointer, size_t bytes, hsa_amd_svm_attribute_pair_t*,
                                        size_t) {
  const uintptr_t base = address_of(pointer);
  std::lock_guard lock(table().mutex);
  if (find_region(base)) return HSA_STATUS_SUCCESS;
  if (allocation_must_fail(bytes)) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  table().regions[base] = {Region::Managed, base, bytes, base, {CPU, PoolKind::Fine}};
  managed_ranges++;
  return HSA_STATUS_SUCCESS;
}

// A real driver hears from the kernel when such memory goes away. This library is preloaded
// instead.
extern "C" int munmap(void* pointer, size_t bytes) noexcept {
  if (managed_ranges > 0) {
    std::lock_guard lock(table().mutex);
    const auto entry = table().regions.find(address_of(pointer));
    if (entry != table().regions.end() && entry->second.kind == Region::Managed) {
      table().regions.erase(entry);
      managed_ranges--;
    }
  }
  return syscall(SYS_munmap, pointer, bytes);
}

// ---- Queries ------------------------------------------------------------------------------------

hsa_status_t hsa_amd_pointer_info(const void* pointer, hsa_amd_pointer_info_t* out,
                                  void* (*)(size_t), uint32_t* accessible_count, hsa_agent_t**) {
  if (!pointer || !out || out->size == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (accessible_count) *accessible_count = 0;
  auto region = find_region(address_of(pointer));
  if (!region) region = find_by_host_address(address_of(pointer), 1);
  if (region && region->kind == Region::Registered && settings().svm) region.reset();

  hsa_amd_pointer_info_t info{};
  info.size = std::min<uint32_t>(out->size, sizeof info);
  info.agentOwner = NO_OWNER;
  const bool managed = region && region->kind == Region::Managed;
  if (region && (!managed || managed_is_reserved.value_or(settings().managed_is_reserved))) {
    constexpr auto RESERVED_ADDRESS = static_cast<hsa_amd_pointer_type_t>(5);  // New in ROCm 7.
    info.type = managed                              ? RESERVED_ADDRESS
                : region->kind == Region::Registered ? HSA_EXT_POINTER_TYPE_LOCKED
                                                     : HSA_EXT_POINTER_TYPE_HSA;
    info.agentBaseAddress = reinterpret_cast<void*>(region->base);
    info.hostBaseAddress = reinterpret_cast<void*>(region->host);
    info.sizeInBytes = region->bytes;
    info.global_flags = region->pool.global_flags();
    if (!managed) info.agentOwner = region->pool.owner;
  }
  std::memcpy(out, &info, info.size);
  return HSA_STATUS_SUCCESS;
}
