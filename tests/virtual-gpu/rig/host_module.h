// A module's source, built for the host under ASan and UBSan, and loaded.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "recipe.h"

namespace vgpu {

struct Span {
  uintptr_t base;
  size_t bytes;
};

// Runs one thread of a kernel, given the bytes of its arguments.
using Entry = void (*)(const char* arguments);

struct HostModule {
  void* library;
  Span image;
  std::vector<Span> shared;  // The __shared__ variables.

  Entry entry(const std::string& kernel) const;
  void* variable(const std::string& name) const;  // Null if there is none.
};

// The library is cached on disk, and stays loaded for good.
HostModule load_host_module(const Recipe& recipe, const std::vector<std::string>& kernels);

}  // namespace vgpu
