"""vLLM's configuration, as it is made and as a spec sees it."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from longshore.integrations.vllm._engine.misfit import assuming


def when_configured(spec_name: str, module: str, check: Callable[[Mapping[str, Any], str], None]) -> None:
    """Once vLLM has made its configuration, gives `check` the extra config of each use of the spec, and the dtype.

    vLLM has no hook there, so this wraps the method that makes it. It leaves alone a vLLM that has no such method.
    """
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (create := getattr(arguments, "create_engine_config", None)) is None:
        return

    def uses(connector: str | None, extra: Any) -> Iterator[Mapping[str, Any]]:
        if connector == "MultiConnector":
            for child in extra.get("connectors", []):
                yield from uses(child.get("kv_connector"), child.get("kv_connector_extra_config", {}))
        elif connector and (extra.get("spec_name"), extra.get("spec_module_path")) == (spec_name, module):
            yield extra

    @functools.wraps(create)
    def create_and_check(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        transfer = getattr(config, "kv_transfer_config", None)
        for extra in uses(getattr(transfer, "kv_connector", None), getattr(transfer, "kv_connector_extra_config", {})):
            with assuming("its configuration has the cache's dtype"):
                dtype = config.cache_config.cache_dtype
                dtype = str(config.model_config.dtype if dtype == "auto" else dtype).removeprefix("torch.")
            check(extra, dtype)
        return config

    arguments.create_engine_config = create_and_check


def extra_config_and_dtype(config: Any) -> tuple[Mapping[str, Any], str]:
    """Of what a spec is made from. Some models choose their cache's dtype only as they load."""
    with assuming("an OffloadingConfig has the extra config and the cache's dtype"):
        return {**config.extra_config, "canonical_layout": config.canonical_layout}, config.model.dtype
