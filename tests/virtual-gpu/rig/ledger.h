// amdgpu's one limit on registered memory. It counts shared pages again for each process.
#pragma once

#include <cstddef>

namespace vgpu {

// False, and nothing is counted, if so many more bytes would pass the limit.
bool charge_registration(size_t bytes);
void refund_registration(size_t bytes);

}  // namespace vgpu
