// The one thread that does all the GPUs' work, a piece at a time.
#pragma once

#include <hsa/hsa.h>

#include <memory>

namespace vgpu {

// A source of work: a queue of packets, or a single copy.
class Source {
 public:
  virtual ~Source() = default;
  // Whether the next piece may start. Called under the lock of `activity()`.
  virtual bool ready() = 0;
  // Does that piece, without the lock, and returns the signal that it completes.
  virtual hsa_signal_t run() = 0;

  bool closed = false;  // The engine drops a closed source.
};

void add_source(std::shared_ptr<Source> source);

}  // namespace vgpu
