"""Programs are written against the names and arguments in public_names.txt. They may grow, but never change."""

import ast
import importlib
import inspect
from pathlib import Path

PROMISED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".kv", ".jagged", ".integrations", ".integrations.sglang", ".integrations.torchrec", ".torch_ops"]
MODULES += [".integrations.transformers"]


def public_items():
    for module in (importlib.import_module("longshore" + name) for name in MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, item
            if inspect.isclass(item):
                members = ((name, getattr(item, name)) for name in vars(item))
                yield from ((f"{path}.{name}", member) for name, member in members if not name.startswith("_"))


def arguments(item):
    """Their names and defaults."""
    if not callable(item) or (inspect.isclass(item) and "__init__" not in vars(item) and not item.__text_signature__):
        return ""
    parameters = [p for p in inspect.signature(item).parameters.values() if p.name != "self" and p.name[0] != "_"]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_public_names_are_those_promised():
    assert sorted(path + arguments(item) for path, item in public_items()) == PROMISED.read_text().splitlines()


def test_every_public_item_has_a_docstring():
    assert [path for path, item in public_items() if not item.__doc__] == []


def test_the_engines_plug_ins_import_only_what_any_user_can():
    """ruff keeps them from private attributes."""
    package, imported = Path(importlib.util.find_spec("longshore.integrations").origin).parent, set()
    for source in [*package.glob("*/**/*.py"), *package.glob("_*.py")]:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    ours = {name for name in imported if name.startswith("longshore.") and ".integrations" not in name}
    assert "longshore.kv" in ours and ours <= {path for path, _ in public_items()}
