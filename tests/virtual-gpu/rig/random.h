// Seeded randomness that is the same with every standard library.
#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace vgpu {

// SplitMix64. With a seed of 0 it makes every choice in order.
class Random {
 public:
  explicit Random(uint64_t seed) : in_order_(seed == 0), state_(seed) {}

  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint32_t below(uint32_t bound) { return in_order_ ? 0 : (next() >> 32) * bound >> 32; }

  // Fills `order` with a permutation of 0..count.
  void permute(std::vector<uint32_t>& order, uint32_t count) {
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    for (uint32_t i = 0; i + 1 < count; i++) std::swap(order[i], order[i + below(count - i)]);
  }

 private:
  bool in_order_;
  uint64_t state_;
};

}  // namespace vgpu
