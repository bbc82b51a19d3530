// The kernels with which HIP itself copies and fills. They have no source here, so they are known
// by name, and do to memory what HIP's do.
#pragma once

#include <string>

namespace vgpu {

// Returns false if `name` is not one of them.
bool run_blit_kernel(const std::string& name, const void* arguments);

}  // namespace vgpu
