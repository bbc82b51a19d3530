"""Carries vLLM's KV offloading, when `--kv-transfer-config` names `LongshoreSpec`. See `docs/vllm.md`."""

from typing import TYPE_CHECKING, Any

from longshore.integrations.vllm._engine import configuration, executor

if TYPE_CHECKING:
    from longshore.integrations.vllm._spec import LongshoreSpec

__all__ = ["LongshoreSpec"]


def __getattr__(name: str) -> Any:
    """Every process of every vLLM loads the plug-in, so only those that use the spec import it."""
    if name != "LongshoreSpec":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from longshore.integrations.vllm._spec import LongshoreSpec

    return LongshoreSpec


def _load_plugin() -> None:
    """vLLM makes its spec only after the model has loaded. This refuses, before that, what the spec would."""
    configuration.when_configured(_check)
    executor.share_stages()


def _check(extra_config: Any, cache_dtype: str, has_recurrent_state: bool) -> None:
    """It must not touch a GPU, since vLLM may yet fork its engine from this process."""
    from longshore.integrations.vllm._spec import checked_settings

    checked_settings(extra_config, cache_dtype, has_recurrent_state)
    configuration.refuse_unknown_keys(extra_config)
    if executor.needing_stages(extra_config):
        # A forked engine does not load the plug-in again.
        executor.share_stages()
