"""What the machine has."""

from __future__ import annotations

from typing import Any, NamedTuple

from briki._library import OUT, Handle, checked, text_of

_describe = checked("bk_devices_describe", OUT)


class DeviceInfo(NamedTuple):
    name: str
    available: bool
    description: str  # of a missing device: what is missing, where it was looked for, and the cure


def describe_devices() -> list[dict[str, Any]]:
    import json  # slow to import, and rarely needed

    text = Handle()
    _describe(text)
    return list(json.loads(text_of(text)))


def devices() -> list[DeviceInfo]:
    """Every device, the missing ones too. It takes no GPU."""
    return [DeviceInfo(each["name"], each["available"], each["description"]) for each in describe_devices()]
