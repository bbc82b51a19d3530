#include "ledger.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "fault.h"
#include "settings.h"

namespace vgpu {
namespace {

using Count = std::atomic<uint64_t>;

Count* open_ledger() {
  const char* path = settings().ledger.c_str();
  if (!*path) return new Count(0);
  const int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, sizeof(Count)) != 0) fault("%s cannot be a ledger", path);
  void* const count = mmap(nullptr, sizeof(Count), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return static_cast<Count*>(count);
}

Count& charged() {
  static Count& count = *open_ledger();
  return count;
}

}  // namespace

bool charge_registration(size_t bytes) {
  if ((charged() += bytes) <= settings().registration_limit) return true;
  refund_registration(bytes);
  return false;
}

void refund_registration(size_t bytes) { charged() -= bytes; }

}  // namespace vgpu
