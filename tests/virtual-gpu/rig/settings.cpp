#include "settings.h"

#include <cstdlib>

#include "fault.h"

namespace vgpu {
namespace {

std::string text(const char* name, const char* otherwise = nullptr) {
  const char* value = std::getenv(name);
  if (!value && !otherwise) fault("%s is not set: run this with scripts/virtual-gpu", name);
  return value ? value : otherwise;
}

uint64_t number(const char* name, uint64_t otherwise) {
  const char* value = std::getenv(name);
  if (!value) return otherwise;
  char* end;
  const uint64_t parsed = std::strtoull(value, &end, 10);
  if (end == value || *end) fault("%s must be a number, not '%s'", name, value);
  return parsed;
}

Settings read_environment() {
  Settings read;
  read.architecture = text("VGPU_ARCH");
  read.cache = text("VGPU_CACHE");
  read.wave = read.architecture.rfind("gfx9", 0) == 0 ? 64 : 32;
  read.gpus = number("VGPU_GPUS", 2);
  read.multiprocessors = number("VGPU_MULTIPROCESSORS", 1);
  read.seed = number("VGPU_SEED", 1);
  read.fail_allocation = number("VGPU_FAIL_ALLOCATION", 0);
  read.svm = number("VGPU_SVM", 0);
  read.other_address = !read.svm && number("VGPU_OTHER_ADDRESS", 1);
  read.caches_registered =
      read.architecture == "gfx950" || read.architecture.rfind("gfx12", 0) == 0;
  read.registration_limit = number("VGPU_REGISTRATION_LIMIT", UINT64_MAX);
  read.ledger = text("VGPU_LEDGER", "");
  read.faulty_kernel = text("VGPU_FAULTY_KERNEL", "");
  read.managed_is_reserved = number("VGPU_MANAGED_IS_RESERVED", HIP_MAJOR >= 7);
  return read;
}

}  // namespace

const Settings& settings() {
  // Like all of the rig's state it is never destroyed: HIP goes on calling while the process exits.
  static const Settings& settings = *new Settings(read_environment());
  return settings;
}

}  // namespace vgpu
