"""What programs may use of the crate `longshore`, from rustdoc's JSON of it and of the crates that it re-exports."""

import json


class Api:
    def __init__(self, folder):
        self.crates = {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}

    def items(self):
        """Each public path, with the name of the crate that defines it, and its item there."""
        return self._members("longshore", self._root("longshore"), "longshore")

    def _root(self, crate):
        return self._item(crate, self.crates[crate]["root"])

    def _item(self, crate, number):
        return self.crates[crate]["index"][str(number)]

    def _members(self, crate, parent, path):
        for item in (self._item(crate, number) for number in self._children(crate, parent)):
            is_public = item["visibility"] == "public" or (
                item["visibility"] == "default" and "module" not in parent["inner"]
            )
            if not is_public or "doc(hidden)" in str(item["attrs"]):
                continue
            home, name, use = crate, item["name"], item["inner"].get("use")
            if use:
                (home, item), name = self._definition(crate, use["id"]), use["name"]
            if use and use["is_glob"]:
                yield from self._members(home, item, path)
            else:
                yield f"{path}::{name}", home, item
                yield from self._members(home, item, f"{path}::{name}")

    def _children(self, crate, item):
        ((kind, inner),) = item["inner"].items()
        if kind not in ("module", "trait", "struct", "enum", "variant"):
            return []
        children = inner.get("items", []) + inner.get("variants", [])
        if isinstance(inner.get("kind"), dict):
            (fields,) = inner["kind"].values()
            children += fields["fields"] if isinstance(fields, dict) else fields
        for block in (self._item(crate, number)["inner"]["impl"] for number in inner.get("impls", [])):
            children += [] if block["trait"] else block["items"]
        return children

    def _definition(self, crate, number):
        summary = self.crates[crate]["paths"][str(number)]
        home = summary["path"][0]
        known = self.crates[home]["paths"].items()
        same = (n for n, other in known if (other["path"], other["kind"]) == (summary["path"], summary["kind"]))
        return home, self._item(home, next(same))


def types(item):
    """Those of a function, field, constant or alias, without what may change freely."""
    ((kind, inner),) = item["inner"].items()
    if kind == "function":
        return plain([[given for _, given in inner["sig"]["inputs"]], inner["sig"]["output"]])
    if kind in ("constant", "assoc_const", "static", "type_alias"):
        return plain(inner["type"])
    return plain(inner) if kind == "struct_field" else None


def plain(value):
    """A type is known by its last name, however it was imported."""
    if isinstance(value, list):
        return [plain(entry) for entry in value]
    if isinstance(value, dict):
        kept = {key: member for key, member in value.items() if key not in ("id", "lifetime")}
        return {key: member.split("::")[-1] if key == "path" else plain(member) for key, member in kept.items()}
    return value
