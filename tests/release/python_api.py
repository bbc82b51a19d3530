"""What programs may use of the `longshore` that Python finds. As a script, it prints all of that as JSON."""

import importlib
import inspect
import json
import pkgutil
from importlib import metadata

import torch

import longshore

# In place of parameters. Programs do not themselves call a protocol's method, or a class with no constructor.
ATTRIBUTE, IMPLICIT = "an attribute", "not for programs to call"


def public_names():
    found = [module.name for module in pkgutil.walk_packages(longshore.__path__, "longshore.")]
    for module in map(importlib.import_module, ["longshore", *(name for name in found if "._" not in name)]):
        yield module.__name__
        for name in module.__all__:
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(item):
                yield from (f"{path}.{member}" for member in public_members(item))


def public_members(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("longshore"):
            yield from (name for name in fields(base) if name[0] != "_")
            for name, member in vars(base).items():
                is_protocol = name.startswith("__") and callable(member) and not hasattr(object, name)
                if name[0] != "_" or is_protocol:
                    yield name


def fields(item):
    """A class need not have the attributes that it declares for its instances."""
    return [name for base in getattr(item, "__mro__", []) for name in inspect.get_annotations(base)]


def parameters(path):
    """Each one's name, kind and default. It raises if `path` is gone."""
    owner, _, name = path.rpartition(".")
    if owner and name in fields(pkgutil.resolve_name(owner)):
        return ATTRIBUTE
    item = pkgutil.resolve_name(path)
    if not callable(item):
        return ATTRIBUTE
    has_no_constructor = inspect.isclass(item) and item.__init__ is object.__init__ and "__new__" not in vars(item)
    if name.startswith("__") or has_no_constructor:
        return IMPLICIT
    found = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def operators():
    importlib.import_module("longshore.torch_ops")
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("longshore::")]


def entry_points():
    return [[point.group, point.name] for point in metadata.distribution("longshore").entry_points]


if __name__ == "__main__":
    names = {path: parameters(path) for path in public_names()}
    print(json.dumps({"names": names, "operators": operators(), "entry_points": entry_points()}))
