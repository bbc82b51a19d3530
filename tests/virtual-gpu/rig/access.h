// Checks every load and store of a kernel against the memory that its GPU can reach.
//
// It also gives registered memory its second address. The host's pages cannot be mapped twice, so
// the device's range is a mirror: a page is copied in when a kernel first touches it, and the bytes
// that the kernel changed are copied back by the time it ends.
#pragma once

#include <hsa/hsa.h>

#include "host_module.h"

namespace vgpu {

// `module` and `stacks` hold the kernel's variables, which are left to ASan's red zones.
void begin_accesses(hsa_agent_t gpu, Span module, Span stacks, Span dynamic_shared);
void end_accesses();

// Copies mirrored pages back early if there are many. Only between blocks.
void limit_mirrors();

// Shows the host what kernels have written to registered memory, on the GPUs that cache it.
void write_back_caches();

// Flips a bit of what the running kernel has stored, as a faulty GPU might.
void spoil_a_store();

}  // namespace vgpu
