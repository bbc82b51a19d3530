"""A residual sum fused with an RMS norm, in bf16, from one source for NVIDIA and AMD. With no GPU it only compiles."""

import torch

import longshore

SOURCE = """
struct Args {
  const bf16* x;
  bf16* residual;
  const bf16* weight;
  bf16* out;
  u64 rows;
  u32 width;
  float epsilon;
};

// Every thread of the block gets the sum.
LS_DEVICE float block_sum(float value) {
  __shared__ float of_wave[THREADS / ls::WAVE];
  value = ls::wave_sum(value);
  __syncthreads();  // The last call's sums have been read.
  if (ls::lane() == 0) of_wave[ls::wave()] = value;
  __syncthreads();
  return ls::wave_sum(ls::lane() < THREADS / ls::WAVE ? of_wave[ls::lane()] : 0.0f);
}

// A block takes a row at a time, and keeps it in shared memory between its two passes.
LS_KERNEL(add_rms_norm, Args, THREADS) {
  extern __shared__ bf16 sums[];
  for (u64 row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const u64 start = row * args.width;
    float squares = 0;
    for (u32 i = threadIdx.x; i < args.width; i += THREADS) {
      const bf16 sum(float(args.x[start + i]) + float(args.residual[start + i]));
      args.residual[start + i] = sums[i] = sum;
      squares += float(sum) * float(sum);
    }
    const float scale = rsqrtf(block_sum(squares) / args.width + args.epsilon);
    for (u32 i = threadIdx.x; i < args.width; i += THREADS)
      args.out[start + i] = bf16(float(sums[i]) * scale * float(args.weight[i]));
  }
}
"""
THREADS = 256
KERNEL = longshore.Kernel(SOURCE, "add_rms_norm", defines={"THREADS": THREADS})


def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Adds `x` to `residual`, and leaves the norm of the sum in `out`."""
    rows, width = x.shape
    # A launch checks types and devices. Only we know the shapes.
    if not x.shape == residual.shape == out.shape or weight.shape != (width,):
        raise ValueError("x, residual and out must have one shape, and weight must be as long as their rows")
    arrays = {"x": x, "residual": residual, "weight": weight, "out": out}
    KERNEL.launch(rows, THREADS, shared_bytes=2 * width, rows=rows, width=width, epsilon=1e-6, **arrays)


def main() -> None:
    if not torch.cuda.is_available():
        print(f"There is no GPU. For an H100 the kernel is {len(KERNEL.cross_compile('sm_90')):,} bytes.")
        return
    x, residual, out = torch.randn(3, 1024, 4096, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(4096, dtype=torch.bfloat16, device="cuda")
    expected = torch.nn.functional.rms_norm((x + residual).float(), [4096], weight.float(), 1e-6)
    add_rms_norm(x, residual, weight, out)
    torch.testing.assert_close(out, expected.bfloat16())
    print(f"On {torch.cuda.get_device_name()}, the kernel agrees with torch.")


if __name__ == "__main__":
    main()
