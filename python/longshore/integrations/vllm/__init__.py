"""Carries vLLM's KV offloading, when `--kv-transfer-config` names `LongshoreSpec`. See `docs/vllm.md`."""

from typing import TYPE_CHECKING, Any

from longshore.integrations.vllm._engine import classes, configuration, jobs
from longshore.integrations.vllm._settings import Settings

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
    configuration.when_configured("LongshoreSpec", __name__, _check)


def _check(extra_config: Any, cache_dtype: str) -> None:
    """It must not touch a GPU, since vLLM may yet fork its engine from this process."""
    from longshore.integrations.vllm._worker import Worker

    classes.probe_classes(Worker)
    jobs.probe_jobs()
    Settings.read(extra_config, cache_dtype)
