// Address space for the GPU's memory. A page costs nothing until it is written.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vgpu {

// No other memory lies this close to what the functions below return.
constexpr size_t GUARD_BYTES = 256 << 10;

uintptr_t map_zeros(size_t bytes);
uintptr_t map_garbage(size_t bytes);

// Closed pages keep their contents, but any access to them is a segmentation fault.
void set_open(uintptr_t base, size_t bytes, bool open);

// Frees the pages but keeps their addresses, so that a stale pointer never becomes valid again.
void retire(uintptr_t base, size_t bytes);

}  // namespace vgpu
