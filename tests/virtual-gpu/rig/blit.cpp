#include "blit.h"

#include <algorithm>

#include "memory.h"

namespace vgpu {
namespace {

void fill(uintptr_t address, size_t bytes, uintptr_t pattern, size_t pattern_bytes) {
  char* to = contents(address, bytes);
  size_t filled = std::min(pattern_bytes, bytes);
  std::memcpy(to, contents(pattern, pattern_bytes), filled);
  for (; filled < bytes; filled *= 2)
    std::memcpy(to + filled, to, std::min(filled, bytes - filled));
}

#if HIP_MAJOR == 5
struct Fill {
  uintptr_t as_width[4];  // One is set, for elements of 1, 2, 4 or 8 bytes.
  uintptr_t pattern;
  uint32_t pattern_elements;
  uint64_t first_element, repeats;

  void run() const {
    size_t shift = 3;
    while (!as_width[shift]) shift--;
    const size_t pattern_bytes = size_t{pattern_elements} << shift;
    fill(as_width[shift] + (first_element << shift), repeats * pattern_bytes, pattern,
         pattern_bytes);
  }
};

struct Copy {
  uintptr_t from, to;
  uint64_t from_offset, to_offset, threads;
  uint32_t tail;  // The last thread's bytes, the others having four; or 8 if each has one.

  void run() const {
    copy_bytes(to + to_offset, from + from_offset, tail == 8 ? threads : (threads - 1) * 4 + tail);
  }
};
#else
struct Fill {
  uintptr_t to, pattern;
  uint32_t pattern_elements, element_bytes;
  uintptr_t end;

  void run() const { fill(to, end - to, pattern, size_t{pattern_elements} * element_bytes); }
};

struct Copy {
  uintptr_t from, to;
  uint64_t bytes;

  void run() const { copy_bytes(to, from, bytes); }
};
#endif

struct AlignedCopy {
  uintptr_t from, to;
  uint64_t from_element, to_element, elements;
  uint32_t element_bytes;

  void run() const {
    copy_bytes(to + to_element * element_bytes, from + from_element * element_bytes,
               elements * element_bytes);
  }
};

struct RectangleCopy {
  struct Layout {
    uint64_t row_pitch, slice_pitch, start, unused;
    uint64_t row(uint64_t y, uint64_t z) const { return start + y * row_pitch + z * slice_pitch; }
  };
  uintptr_t from, to;
  alignas(32) Layout from_layout;
  Layout to_layout;
  uint64_t width, height, depth, element_bytes;

  void run() const {
    for (uint64_t z = 0; z < depth; z++) {
      for (uint64_t y = 0; y < height; y++) {
        copy_bytes(to + to_layout.row(y, z) * element_bytes,
                   from + from_layout.row(y, z) * element_bytes, width * element_bytes);
      }
    }
  }
};

template <class Kernel>
bool run(const void* arguments) {
  Kernel kernel;
  std::memcpy(&kernel, arguments, sizeof kernel);
  kernel.run();
  return true;
}

}  // namespace

bool run_blit_kernel(const std::string& name, const void* arguments) {
  if (name == "__amd_rocclr_fillBufferAligned") return run<Fill>(arguments);
  if (name == "__amd_rocclr_copyBuffer") return run<Copy>(arguments);
  if (name == "__amd_rocclr_copyBufferAligned") return run<AlignedCopy>(arguments);
  if (name == "__amd_rocclr_copyBufferRect" || name == "__amd_rocclr_copyBufferRectAligned") {
    return run<RectangleCopy>(arguments);
  }
  return name == "__amd_rocclr_initHeap";  // For malloc in kernels, which none here can call.
}

}  // namespace vgpu
