// Loads code objects, and finds what to run for a launch.
#pragma once

#include <hsa/hsa.h>

namespace vgpu {

void dispatch(hsa_agent_t gpu, const hsa_kernel_dispatch_packet_t& packet);

}  // namespace vgpu
