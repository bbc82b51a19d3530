// What the environment asks of the virtual GPU. The defaults are the harsh ones.
#pragma once

#include <cstdint>
#include <string>

namespace vgpu {

struct Settings {
  std::string architecture;
  std::string cache;  // The folder for kernels built for the host.
  std::string ledger;  // The file in which a machine's processes count what they have registered.
  std::string faulty_kernel;
  uint64_t registration_limit;
  uint32_t wave;
  uint32_t gpus;
  uint32_t multiprocessors;
  uint64_t seed;             // 0 runs blocks, waves and lanes in order.
  uint64_t fail_allocation;  // Counted from 1 over the whole process; 0 fails none.
  bool other_address;        // Registered memory has its own address on the device.
  bool svm;                  // The kernel registers memory, in place, and HSA keeps no record.
  bool caches_registered;    // Kernels' writes to it wait for a release to the system.
  bool managed_is_reserved;  // hsa_amd_pointer_info answers as it does from ROCm 7 on.
};

const Settings& settings();

}  // namespace vgpu
