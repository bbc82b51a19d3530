// Whether a release of HIP that the rig has never met starts on it: it compiles, copies and fills.
// Nothing of Longshore's takes part, so a fault of Longshore's cannot pass for a change in HIP.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

namespace {

template <class... Arguments>
void call(const char* library, const char* name, Arguments... arguments) {
  void* const loaded = dlopen(library, RTLD_NOW);
  void* const function = loaded ? dlsym(loaded, name) : nullptr;
  if (!function || reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) != 0) {
    std::fprintf(stderr, "%s: %s\n", name, function ? "it failed" : dlerror());
    std::exit(1);
  }
}

}  // namespace

int main() {
  const char *const hip = "libamdhip64.so.7", *const rtc = "libhiprtc.so.7";
  constexpr int ANY_DIRECTION = 4;
  void *on_gpu, *program;
  char byte = 0;
  call(hip, "hipMalloc", &on_gpu, sizeof byte);
  call(hip, "hipMemset", on_gpu, 7, sizeof byte);
  call(hip, "hipMemcpy", &byte, on_gpu, sizeof byte, ANY_DIRECTION);
  call(rtc, "hiprtcCreateProgram", &program, "__global__ void k() {}", "k", 0, nullptr, nullptr);
  const char* option = "--offload-arch=gfx950";
  call(rtc, "hiprtcCompileProgram", program, 1, &option);
  return byte != 7;
}
