#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "fault.h"
#include "random.h"

namespace vgpu {
namespace {

constexpr size_t GARBAGE_BYTES = 8 << 20;

uintptr_t map(uintptr_t at, size_t bytes, int protection, int file = -1) {
  const int flags =
      MAP_PRIVATE | MAP_NORESERVE | (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
  void* mapped = mmap(reinterpret_cast<void*>(at), bytes, protection, flags, file, 0);
  if (mapped == MAP_FAILED) fault("cannot map %zu bytes: %s", bytes, std::strerror(errno));
  return reinterpret_cast<uintptr_t>(mapped);
}

uintptr_t reserve(size_t bytes) { return map(0, bytes + 2 * GUARD_BYTES, PROT_NONE) + GUARD_BYTES; }

int make_garbage_file() {
  Random random(1);
  std::vector<uint64_t> words(8 << 10);
  for (uint64_t& word : words) word = random.next() | 0x0101010101010101;  // No byte is zero.
  const ssize_t piece = words.size() * sizeof words[0];
  const int file = memfd_create("virtual-gpu-garbage", MFD_CLOEXEC);
  for (size_t written = 0; written < GARBAGE_BYTES; written += piece) {
    if (write(file, words.data(), piece) != piece) fault("no garbage: %s", std::strerror(errno));
  }
  return file;
}

}  // namespace

uintptr_t map_zeros(size_t bytes) { return map(reserve(bytes), bytes, PROT_READ | PROT_WRITE); }

// Maps one file of garbage over and over, copy-on-write.
uintptr_t map_garbage(size_t bytes) {
  static const int garbage = make_garbage_file();
  const uintptr_t base = reserve(bytes);
  for (size_t offset = 0; offset < bytes; offset += GARBAGE_BYTES) {
    map(base + offset, std::min(GARBAGE_BYTES, bytes - offset), PROT_READ | PROT_WRITE, garbage);
  }
  return base;
}

void set_open(uintptr_t base, size_t bytes, bool open) {
  if (mprotect(reinterpret_cast<void*>(base), bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE)) {
    fault("cannot protect %zu bytes: %s", bytes, std::strerror(errno));
  }
}

void retire(uintptr_t base, size_t bytes) { map(base, bytes, PROT_NONE); }

}  // namespace vgpu
