"""SGLang 1.0.1's HiCache kernels for an H100, with its own choice of kernel and quota for each case.

Run `get-sglang FOLDER` first. Building needs nvcc and takes about 20 s; the results stay in FOLDER.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

_COPY_ENTRIES = {f"launch_{name}": f"run_{name}" for name in ("one", "all", "one_mla", "all_mla")}
_STAGED_ENTRIES = {"launch": "run_all_lf_pf_staged", "launch_mla": "run_all_mla_lf_pf_staged"}


class Kernels:
    """The built modules. They take torch tensors, and use torch's current stream."""

    def __init__(self, folder: Path, row_sizes: Iterable[int]) -> None:
        self._folder = folder.resolve()
        os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
        sys.path.insert(0, str(self._folder / "site"))
        import tvm_ffi

        self.on_torch_stream = tvm_ffi.use_torch_stream
        recipes = {"bulk": ("hicache_tma.cuh", "HiCacheTmaKernel<32768, 6, 4, 4>", _COPY_ENTRIES)}
        for row in row_sizes:
            shape = f"<{row}, {4 if row <= 512 else 2 if row <= 1024 else 1}, 2, 1024>"
            recipes[f"staged-{row}"] = (
                "staged_write_back.cuh",
                "HiCacheStagedWriteBackKernel" + shape,
                _STAGED_ENTRIES,
            )
            if row % 128 == 0:
                recipes[f"register-{row}"] = ("hicache.cuh", "HiCacheKernel" + shape, _COPY_ENTRIES)
        with ThreadPoolExecutor() as builders:
            built = {name: builders.submit(self._build, name, *recipe) for name, recipe in recipes.items()}
        self.modules = {name: tvm_ffi.load_module(str(library.result())) for name, library in built.items()}

    def _build(self, name: str, header: str, kernel: str, entries: dict[str, str]) -> Path:
        library = self._folder / "built" / f"{name}.so"
        if library.exists():
            return library
        jit, ffi = self._folder / "sglang/kernels/jit", self._folder / "site/tvm_ffi"
        lines = [
            f"#include <tvm/ffi/{h}.h>" for h in ("container/tensor", "dtype", "error", "extra/c_env_api", "function")
        ]
        lines += [f"#include <kvcacheio/{header}>", "namespace sglang {"]
        lines += [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({entry}, (&{kernel}::{run}));" for entry, run in entries.items()]
        source = library.with_suffix(".cu")
        source.parent.mkdir(exist_ok=True)
        source.write_text("\n".join([*lines, "}"]))
        options = "-shared -Xcompiler -fPIC -std=c++20 -O3 --expt-relaxed-constexpr -cudart shared -ltvm_ffi"
        target = "-DSGL_CUDA_ARCH=900 -gencode=arch=compute_90a,code=sm_90a"
        folders = [f"-I{jit}/include", f"-I{jit}/csrc", f"-I{ffi}/include", f"-L{ffi}/lib"]
        subprocess.run(["nvcc", source, "-o", library, *folders, *options.split(), *target.split()], check=True)
        return library


class Pool:
    """A host pool in one of SGLang's layouts, for a cache of shape (K/V, layer, token, row)."""

    def __init__(self, kernels: Kernels, cache: torch.Tensor, pinned: torch.Tensor, layout: str, page: int) -> None:
        buffers, layers, tokens, row = cache.shape
        self._kernels, self._cache, self._page = kernels, cache, page
        pinned = pinned[: cache.numel()]
        by_token = pinned.view(buffers, tokens, layers, row)
        self._host = pinned.view(cache.shape) if layout == "layer_first" else by_token.transpose(1, 2)
        self._is_staged = layout == "page_first"
        rows_per_stage = min(128, 1 << ((32768 // row).bit_length() - 1))
        self._is_bulk = row % 16 == 0 and page % rows_per_stage == 0
        self._module = kernels.modules["bulk" if self._is_bulk else f"register-{row}"]

    def loader(self, device_indices: torch.Tensor, host_indices: torch.Tensor) -> Callable[[], None]:
        """A launch for each layer."""
        launch = self._entry(self._module, "launch_one")
        pairs = zip(self._cache.unbind(1), self._host.unbind(1), strict=True)
        calls = [(*cache, device_indices, *host, host_indices) for cache, host in pairs]
        return self._caller(launch, calls)

    def saver(self, device_indices: torch.Tensor, host_indices: torch.Tensor) -> Callable[[], None]:
        """Staged for page_first, and one kernel for layer_first. `host_indices` are on the CPU."""
        buffers, layers, _, row = self._cache.shape
        cache_table = self._tables(self._cache)
        if not self._is_staged:
            sizes = (row, self._host.stride(2), *([row] if self._is_bulk else []))
            call = (*self._tables(self._host), host_indices.cuda(), *cache_table, device_indices, *sizes)
            return self._caller(self._entry(self._module, "launch_all"), [call])

        page, host = self._page, self._host.transpose(1, 2)
        pages = max(64, min(4096, (64 << 20) // (buffers * layers * row)) // page)
        staging = torch.empty(buffers, pages * page, layers, row, dtype=torch.uint8, device="cuda")
        chunks = zip(host_indices.split(pages * page), device_indices[::page].contiguous().split(pages), strict=True)
        calls = [(*host, slots, *staging[:, : len(slots)], firsts, *cache_table, page) for slots, firsts in chunks]
        return self._caller(self._entry(self._kernels.modules[f"staged-{row}"], "launch"), calls)

    def _entry(self, module: Any, name: str) -> Any:
        return getattr(module, name if len(self._cache) == 2 else f"{name}_mla")

    def _caller(self, launch: Any, calls: list[tuple[Any, ...]]) -> Callable[[], None]:
        def run() -> None:
            with self._kernels.on_torch_stream():
                for arguments in calls:
                    launch(*arguments)

        return run

    @staticmethod
    def _tables(pool: torch.Tensor) -> list[torch.Tensor]:
        return [torch.tensor([layer.data_ptr() for layer in half], dtype=torch.uint64, device="cuda") for half in pool]
