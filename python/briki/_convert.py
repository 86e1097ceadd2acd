"""`python -m briki convert`: weights in any format that `briki.load` opens, as a safetensors file."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import briki
from briki import _structure
from briki.errors import ArgumentError, Unsupported


def _mapping(value: Any, option: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{option} needs a dictionary, but there is a {type(value).__name__}")
    return value


def _without_prefix(value: Mapping[Any, Any], prefix: str) -> Any:
    stripped: Any = OrderedDict(
        (name.removeprefix(prefix) if isinstance(name, str) else name, item) for name, item in value.items()
    )
    if len(stripped) != len(value):
        raise ArgumentError(f"without {prefix!r}, two names would be the same")
    if list(stripped) == list(value):
        raise ArgumentError(f"no name starts with {prefix!r}")
    if isinstance(versions := getattr(value, "_metadata", None), Mapping):  # by module, whose name has no last dot
        stripped._metadata = {f"{name}.".removeprefix(prefix)[:-1]: each for name, each in versions.items()}
    return stripped


def convert(source: str, target: str, keys: list[str], prefix: str | None) -> int:
    """Gives the number of tensors written."""
    if target.endswith(".onnx"):
        raise Unsupported(
            "weights hold no graph to write as ONNX. Load them into the model, and call briki.onnx.export"
        )
    if target.endswith((".pt", ".pth")):
        raise Unsupported("Briki writes safetensors, which PyTorch opens with the safetensors package")
    value = briki.load_onnx(source).state_dict() if source.endswith(".onnx") else briki.load(source)
    for key in keys:
        if key not in _mapping(value, "--key"):
            raise ArgumentError(f"{source} has no key {key!r}, only {', '.join(map(repr, value)):.500}")
        value = value[key]
    if prefix:
        value = _without_prefix(_mapping(value, "--strip-prefix"), prefix)
    briki.save(value, target)
    return len(_structure.flatten(value)[0])
