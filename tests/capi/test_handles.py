"""Gives every function of briki.h nulls, and handles of the wrong kind. The list is read from the header."""

import ctypes
import os
import re
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "capi/briki.h").read_text(), flags=re.DOTALL)
HANDLES = re.findall(r"typedef struct (bk_\w+) \1;", HEADER)
FUNCTIONS = {
    name: [" ".join(parameter.replace("const", "").split()) for parameter in parameters.split(",")]
    for name, parameters in re.findall(r"BK_CHECKED bk_error \*(\w+)\(([^)]*)\)", HEADER)
}
BK_ERROR_ARGUMENT = 1
library = ctypes.CDLL(os.environ.get("BRIKI_LIBRARY") or str(ROOT / "build/lib/libbriki.so"))
library.bk_error_message.restype = ctypes.c_char_p


def call(name, *arguments):
    """Gives the error's code and message."""
    function = getattr(library, name)
    function.restype = ctypes.c_void_p
    error = ctypes.c_void_p(function(*arguments))
    outcome = library.bk_error_code(error), library.bk_error_message(error).decode()
    library.bk_release(error)
    return outcome


def new(name, *arguments):
    handle = ctypes.c_void_p()
    assert call(name, *arguments, ctypes.byref(handle)) == (0, ""), name
    return handle


def sample(kind):
    """A handle of that kind, or None for one that is hard to come by."""
    context, device = new("bk_context_new", None), new("bk_device_open", b"cpu")
    makers = {
        "bk_context": lambda: context,
        "bk_device": lambda: device,
        "bk_tensor": lambda: new("bk_tensor_new", context, device, 1, 0, None, bytes(4)),
        "bk_attrs": lambda: new("bk_attrs_new", None),
        "bk_dict": lambda: new("bk_dict_new"),
        "bk_value": lambda: new("bk_value_from_dict", new("bk_dict_new")),
        "bk_plan": lambda: new("bk_plan_new"),
        "bk_layer": lambda: new("bk_layer_new", context, b"sequential", None),
        "bk_model": lambda: new("bk_layer_compile", sample("bk_layer")),
        "bk_optimizer": lambda: new("bk_optimizer_new", b"sgd", None),
        "bk_scaler": lambda: new("bk_scaler_new", context, None),
    }
    return makers[kind]() if kind in makers else None


def handle_kind(parameter):
    """The kind of a handle or an array of handles that is passed in."""
    match = re.fullmatch(r"(bk_\w+) \*( \*)?\w+", parameter)
    return match[1] if match and match[1] in HANDLES else None


def passed(parameter, handle):
    return ctypes.pointer(handle) if "* *" in parameter and handle else handle


def number(parameter, value):
    return ctypes.c_double(value) if parameter.startswith("double") else ctypes.c_int64(value)


def plausible(parameter):
    if kind := handle_kind(parameter):
        return passed(parameter, sample(kind))
    if parameter.startswith("char *") and "**" not in parameter:
        return b"missing/file" if "path" in parameter else b"relu"
    if "*" in parameter:
        return ctypes.create_string_buffer(256)
    if parameter.startswith("bk_"):
        return None if "destructor" in parameter else ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
    return number(parameter, int(bool(re.search("count|capacity|dtype", parameter))))


def handles_of(name):
    return [position for position, parameter in enumerate(FUNCTIONS[name]) if handle_kind(parameter)]


@tap.each([name for name, parameters in FUNCTIONS.items() if any("*" in parameter for parameter in parameters)])
def test_all_null(name):
    arguments = [
        None if "*" in parameter or "bk_" in parameter else number(parameter, 0) for parameter in FUNCTIONS[name]
    ]
    code, message = call(name, *arguments)
    assert code == BK_ERROR_ARGUMENT and message, (code, message)


@tap.each([name for name in FUNCTIONS if handles_of(name)])
def test_each_handle_of_the_wrong_kind(name):
    parameters, text = FUNCTIONS[name], new("bk_ops_describe")
    for position in handles_of(name):
        arguments = [plausible(parameter) for parameter in parameters]
        if name == "bk_plan_end":
            assert call("bk_plan_begin", arguments[0], sample("bk_plan"), ctypes.c_uint64(), None, 0, None) == (0, "")
        arguments[position] = passed(parameters[position], text)
        code, message = call(name, *arguments)
        assert code == BK_ERROR_ARGUMENT and "text" in re.findall(r"\w+", message), (parameters[position], message)
        buffers = (argument.raw for argument in arguments if isinstance(argument, ctypes.Array))
        assert not any(any(raw) for raw in buffers), f"with a wrong {parameters[position]}, an output was written"
        if arguments[position] and not sample(handle_kind(parameters[position])):
            break  # the later handles would be checked after this one


@tap.each([name for name in FUNCTIONS if len(FUNCTIONS[name]) > 1])
def test_each_pointer_null_and_each_count_negative(name):
    parameters = FUNCTIONS[name]
    for position, parameter in enumerate(parameters):
        is_count = parameter.startswith("int") and "*" not in parameter and re.search("count|rank|capacity", parameter)
        if is_count or "*" in parameter:
            arguments = [plausible(other) for other in parameters]
            arguments[position] = number(parameter, -1) if is_count else None
            code, message = call(name, *arguments)
            assert message if code else not is_count, parameter  # some pointers are optional


if __name__ == "__main__":
    tap.main()
