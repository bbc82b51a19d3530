"""Carries vLLM's KV offloading, when `--kv-transfer-config` names `LongshoreSpec`. See `docs/vllm.md`."""

from longshore.integrations.vllm._spec import LongshoreSpec

__all__ = ["LongshoreSpec"]
