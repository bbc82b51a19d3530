// Runs a kernel's threads as fibers, one block at a time.
#pragma once

#include <hsa/hsa.h>

#include <string>

#include "host_module.h"

namespace vgpu {

struct Launch {
  const char* name;
  hsa_agent_t gpu;
  const HostModule& module;
  Entry entry;
  const char* arguments;
  uint32_t blocks, block_threads, dynamic_shared_bytes;
};

void run_grid(const Launch& launch);

// Names the running kernel, block and thread, for a report.
std::string current_thread();

}  // namespace vgpu
