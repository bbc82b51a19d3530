// How the virtual GPU reports what a real one would crash on, or silently get wrong.
#pragma once

#include <sanitizer/common_interface_defs.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace vgpu {

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fault(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "\nvirtual GPU: %s\n", message);
  __sanitizer_print_stack_trace();
  std::abort();
}

}  // namespace vgpu
