"""An earlier Longshore, in the same process as today's."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock


def kv_of(site: Path) -> ModuleType:
    """`site` is where `pip install --no-deps --target` has put it."""
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(site), *sys.path]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "longshore"]:
            del sys.modules[name]
        module = importlib.import_module("longshore.kv")
    if not Path(module.__file__).resolve().is_relative_to(site.resolve()):
        raise SystemExit(f"{site} has no Longshore")
    return module
