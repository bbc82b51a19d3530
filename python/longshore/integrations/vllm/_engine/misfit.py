"""How an assumption that fails is named."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

TESTED_VERSIONS = "0.33.0 to 0.36.0"
# vLLM shows only the loggers beneath its own.
log = logging.getLogger("vllm.longshore")


class MisfitError(RuntimeError):
    """This vLLM is not as we assume."""


@contextmanager
def assuming(assumption: str) -> Iterator[None]:
    try:
        yield
    except MisfitError:
        raise
    except Exception as cause:
        version = getattr(sys.modules.get("vllm"), "__version__", "of unknown version")
        raise MisfitError(
            f"Longshore does not fit vLLM {version}. It assumes that {assumption}, but met "
            f"{type(cause).__name__}: {cause}. It is tested with vLLM {TESTED_VERSIONS}."
        ) from cause


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{found} in place of {expected}")
