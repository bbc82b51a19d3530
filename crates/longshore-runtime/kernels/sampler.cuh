// Reading a float image: by the texture hardware where the sampler has it, and by arithmetic where not.

namespace ls {

// The twin of Rust's `SamplerHandle`.
struct Sampler {
  u64 texture;
  const float* pixels;  // Null where `texture` is to be used.
  i32 width, height;
  u32 linear, addressing;
};

namespace sampling {

enum : u32 { WRAP, CLAMP, MIRROR, BORDER };

// A coordinate in pixels, near enough to the image for an i32 whatever came in, NaN too.
LS_DEVICE float in_pixels(float at, i32 size, u32 addressing) {
  if (addressing == WRAP || addressing == MIRROR) at -= 2 * floorf(at / 2);
  return fminf(fmaxf(at, -1.0f), 2.0f) * size;
}

// The pixel that stands for pixel `i`; negative for the border.
LS_DEVICE i32 inside(i32 i, i32 size, u32 addressing) {
  if (addressing == CLAMP) return i < 0 ? 0 : i < size ? i : size - 1;
  if (addressing == BORDER) return i < size ? i : -1;
  i = (i + 4 * size) % (2 * size);
  return i < size ? i : addressing == WRAP ? i - size : 2 * size - 1 - i;
}

LS_DEVICE float pixel(const Sampler& s, i32 column, i32 row) {
  column = inside(column, s.width, s.addressing);
  row = inside(row, s.height, s.addressing);
  return column < 0 || row < 0 ? 0.0f : s.pixels[i64(row) * s.width + column];
}

// A pixel with no weight is left out, so that an infinite one spoils no neighbour.
LS_DEVICE float blend(float a, float b, float weight) {
  return weight == 0 ? a : (1 - weight) * a + weight * b;
}

LS_DEVICE float compute(const Sampler& s, float x, float y) {
  const float centre = s.linear ? 0.5f : 0.0f;
  x = in_pixels(x, s.width, s.addressing) - centre;
  y = in_pixels(y, s.height, s.addressing) - centre;
  const i32 left = i32(floorf(x)), top = i32(floorf(y));
  if (!s.linear) return pixel(s, left, top);
  return blend(blend(pixel(s, left, top), pixel(s, left + 1, top), x - left),
               blend(pixel(s, left, top + 1), pixel(s, left + 1, top + 1), x - left), y - top);
}

}  // namespace sampling

// The image at (x, y). It spans 0 to 1 each way, so pixel i of n has its centre at (i + 0.5) / n.
// An image of one row needs no y.
LS_DEVICE float sample(const Sampler& s, float x, float y = 0.5f) {
#if LS_NVIDIA
  if (!s.pixels) return tex2D<float>(s.texture, x, y);
#elif !__HIP_NO_IMAGE_SUPPORT
  if (!s.pixels) return tex2D<float>(reinterpret_cast<hipTextureObject_t>(s.texture), x, y);
#endif
  return sampling::compute(s, x, y);
}

}  // namespace ls
