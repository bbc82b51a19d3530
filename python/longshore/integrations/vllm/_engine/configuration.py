"""vLLM's configuration, as it is made and as a spec sees it."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from longshore.integrations.vllm._engine.misfit import assuming

_SPEC = ("LongshoreSpec", "longshore.integrations.vllm")


def uses(config: Any) -> Iterator[dict[str, Any]]:
    """The extra config of each connector in a `VllmConfig` that names our spec."""

    def within(connector: str | None, extra: Any) -> Iterator[dict[str, Any]]:
        if connector == "MultiConnector":
            for child in extra.get("connectors", []):
                yield from within(child.get("kv_connector"), child.get("kv_connector_extra_config", {}))
        elif connector and (extra.get("spec_name"), extra.get("spec_module_path")) == _SPEC:
            yield extra

    transfer = getattr(config, "kv_transfer_config", None)
    return within(getattr(transfer, "kv_connector", None), getattr(transfer, "kv_connector_extra_config", {}))


def when_configured(check: Callable[[Mapping[str, Any], str, bool], None]) -> None:
    """Once vLLM has made its configuration, calls `check` for each use of the spec: with its extra config, the cache's
    dtype, and whether the model is known to have recurrent state.

    vLLM has no hook there, so this wraps the method that makes it. It leaves alone a vLLM that has no such method.
    """
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (create := getattr(arguments, "create_engine_config", None)) is None:
        return

    @functools.wraps(create)
    def create_and_check(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        for extra in uses(config):
            with assuming("its configuration has the cache's dtype"):
                model, dtype = config.model_config, config.cache_config.cache_dtype
                dtype = str(model.dtype if dtype == "auto" else dtype).removeprefix("torch.")
            check(extra, dtype, any(getattr(model, kind, False) for kind in ("is_hybrid", "is_attention_free")))
        return config

    arguments.create_engine_config = create_and_check


def refuse_unknown_keys(extra_config: Mapping[str, Any]) -> None:
    """From 0.36 vLLM does so itself, but only after the model has loaded."""
    with assuming("the offloading connector has a module for its configuration"):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading import config

    if validate := getattr(config, "validate_extra_config", None):
        with suppress(AttributeError):  # It has come to need more than the keys, and will have its turn.
            validate(SimpleNamespace(extra_config=extra_config))


def extra_config_and_dtype(config: Any) -> tuple[Mapping[str, Any], str]:
    """Of what a spec is made from. Some models choose their cache's dtype only as they load."""
    with assuming("an OffloadingConfig has the extra config and the cache's dtype"):
        return {**config.extra_config, "canonical_layout": config.canonical_layout}, config.model.dtype
