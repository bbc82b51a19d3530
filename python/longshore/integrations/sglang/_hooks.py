"""Which of our functions serves each hook."""

import logging
from collections.abc import Callable
from typing import Any

from longshore.integrations.sglang import (
    _build,
    _growth,
    _indices,
    _metrics,
    _own_bytes,
    _pools,
    _sglang,
    _sharing,
    _sidecars,
    _storage,
    _submit,
)

_log = logging.getLogger(__package__)

_HOOKS: dict[str, Callable[..., Any]] = {
    "check_arguments": _own_bytes.check_arguments,
    "build_pool": _pools.build_pool,
    "destroy_pool": _pools.destroy_pool,
    "agree_on_size": _build.agree_on_size,
    "book_memory": _build.book_memory,
    "allocate": _build.allocate,
    "compile_kernel": _build.compile_kernel,
    "compile_staged_kernel": _build.compile_staged_kernel,
    "take_staging": _build.take_staging,
    "prepare_staging": _build.prepare_staging,
    "assemble_pools": _growth.assemble_pools,
    "build_kv_pool": _growth.build_kv_pool,
    "size_pool": _growth.size_pool,
    "count_v4_pages": _sharing.count_v4_pages,
    "attach_pools": _sidecars.attach_pools,
    "attach_storage": _own_bytes.attach_storage,
    "create_backend": _storage.create_backend,
    "merge_operations": _indices.merge_operations,
    "move_indices": _indices.move_indices,
    "move_pool_indices": _indices.move_pool_indices,
    "submit_save": _submit.submit_save,
    "submit_load": _submit.submit_load,
    "create_metrics": _metrics.create_metrics,
    "count_bytes": _metrics.count_bytes,
}


def register() -> None:
    """Registers every hook, or raises and registers none."""
    if misfits := list(_sglang.misfits()):
        raise RuntimeError("; ".join(misfits))
    for cls in _sglang.KINDS:
        if misfits := list(_sglang.pool_misfits(cls)):
            _log.error("LONGSHORE IS OFF for %s, which SGLang will carry: %s", cls.__name__, "; ".join(misfits))
    if _sglang.VERSION != _sglang.TESTED_VERSION:
        _log.warning("Longshore was tested with SGLang %s, and this is %s", _sglang.TESTED_VERSION, _sglang.VERSION)
    _sglang.register(_HOOKS)
