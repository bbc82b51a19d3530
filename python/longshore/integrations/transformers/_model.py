"""Which models' KV follows from their token ids alone, and how one model is told from another."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

_HASHING_THREADS = 8


class Model:
    """A model as it was when its KV began to be kept."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
            raise TypeError(f"model: expected a model of transformers, found {type(model)}")
        if reason := _unfit_design(model) or _unfit_state(model):
            raise ValueError(f"model: {reason}")
        self._model, self._marks = model, _marks(model)
        self.config = model.config

    def check_unchanged(self) -> None:
        if reason := _unfit_state(self._model):
            raise ValueError(f"model: {reason}")
        if _marks(self._model) != self._marks:
            raise ValueError("model: its weights were changed or moved after the PrefixCache was made; make a new one")

    def sample_cache(self) -> Any:
        """Its cache of one token. A configuration does not tell the rows' shapes reliably."""
        with torch.no_grad():
            output = self._model(torch.zeros(1, 1, dtype=torch.long, device=self._model.device), use_cache=True)
        for value in output.values():
            if isinstance(value, transformers.Cache):
                return value
        raise ValueError(f"model: {type(self._model).__name__} returns no Cache")

    def fingerprint(self) -> bytes:
        """Of every weight, since a fine-tuned model may differ from its base in any one."""
        settings = {name: value for name, value in self.config.to_dict().items() if name != "_name_or_path"}
        tensors = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            weights = dict(zip(tensors, threads.map(_describe, tensors.values()), strict=True))
        whole = [type(self._model).__name__, transformers.__version__, settings, weights]
        return hashlib.sha256(json.dumps(whole, sort_keys=True, default=str).encode()).digest()


def _unfit_design(model: Any) -> str | None:
    name, config = type(model).__name__, model.config
    if config.is_encoder_decoder:
        return f"{name} has an encoder, so its KV does not follow from the decoder's token ids"
    if config.get_text_config(decoder=True) is not config or {"vision_config", "audio_config"} & set(vars(config)):
        return f"{name} takes more than text, so its KV does not follow from token ids"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is bidirectional, so a prefix's KV depends on what follows"
    rotary = getattr(config, "rope_parameters", None) or {}
    for parameters in (rotary, *rotary.values()):  # There may be a set for each kind of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            return f"its rope_type is {parameters['rope_type']!r}, so a prefix's keys depend on the prompt's length"
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        return f"it lies on several devices: {', '.join(sorted(devices))}"
    return None


def _unfit_state(model: Any) -> str | None:
    if getattr(model, "peft_config", None):
        return "it has PEFT adapters, which can be switched unseen; merge them into its weights"
    return "it is in training mode; call model.eval()" if model.training else None


def _marks(model: Any) -> list[tuple[int, int]]:
    """They change when a weight is replaced or written. torch counts no writes to an inference tensor."""
    weights = (*model.parameters(), *model.buffers())
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


def _describe(tensor: Any) -> str:
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(raw).hexdigest()}"
