"""Gives every function of briki.h nulls, wild numbers and handles of the wrong kind. The header gives the list."""

import ctypes
import functools
import os
import re
import tempfile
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
DO_NOTHING = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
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


def must(name, *arguments):
    assert (outcome := call(name, *arguments)) == (0, ""), (name, outcome)


def negated(context, x):
    must("bk_call", context, b"neg", ctypes.byref(x), 1, None, ctypes.byref(y := ctypes.c_void_p()), 1)
    return y


def new_recording(context):
    inputs, outputs, x = sample("bk_dict"), sample("bk_dict"), sample("bk_tensor")
    must("bk_dict_set", inputs, b"x", x)
    must("bk_recording_begin", context, inputs)
    must("bk_dict_set", outputs, b"y", negated(context, x))
    return new("bk_recording_end", context, outputs)


@functools.cache
def onnx_layer():
    context = sample("bk_context")
    with tempfile.NamedTemporaryFile() as file:
        must("bk_onnx_save", context, ctypes.byref(new_recording(context)), 1, None, 0, file.name.encode())
        return new("bk_onnx_load", context, file.name.encode(), sample("bk_device"))


def new_leaf():
    must("bk_tensor_set_requires_grad", x := sample("bk_tensor"), 1)
    return x


def new_tape(context):
    plan, inputs, zero = sample("bk_plan"), ctypes.byref(new_leaf()), ctypes.c_int64()
    must("bk_plan_enter", context, plan, inputs, 1)
    must("bk_plan_vouch", context, zero, None, 0)
    must("bk_plan_leave", context, zero, ctypes.byref(negated(context, inputs._obj)), 1, None)
    return new("bk_plan_replay_taped", context, plan, zero, inputs, 1)


def sample(kind, function=""):
    """A handle of that kind which suits the function, or None for one that is hard to come by."""
    context, device = new("bk_context_new", None), new("bk_device_open", b"cpu")
    if kind == "bk_layer" and "onnx" in function:
        return onnx_layer()
    makers = {
        "bk_context": lambda: context,
        "bk_device": lambda: device,
        "bk_hook": lambda: new("bk_tensor_add_hook", context, new_leaf(), DO_NOTHING, None, None),
        "bk_recording": lambda: new_recording(context),
        "bk_tape": lambda: new_tape(context),
        "bk_tensor": lambda: new("bk_tensor_new", context, device, 1, 0, None, bytes(4)),
        "bk_attrs": lambda: new("bk_attrs_new", None),
        "bk_dict": lambda: new("bk_dict_new"),
        "bk_value": lambda: new("bk_value_from_dict", new("bk_dict_new")),
        "bk_plan": lambda: new("bk_plan_new"),
        "bk_layer": lambda: new("bk_layer_new", context, b"sequential", None),
        "bk_model": lambda: new("bk_layer_compile", onnx_layer()),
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


def plausible(parameter, function):
    if kind := handle_kind(parameter):
        return passed(parameter, sample(kind, function))
    if parameter.startswith("char *") and "**" not in parameter:
        return b"missing/file" if "path" in parameter else b"relu"
    if "*" in parameter:
        return ctypes.create_string_buffer(256)
    if parameter.startswith("bk_"):
        return None if "destructor" in parameter else DO_NOTHING
    if "put_bytes" in parameter:
        return number(parameter, 4)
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
        arguments = [plausible(parameter, name) for parameter in parameters]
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
            arguments = [plausible(other, name) for other in parameters]
            arguments[position] = number(parameter, -1) if is_count else None
            code, message = call(name, *arguments)
            assert message if code else not is_count, parameter  # some pointers are optional


def choices_of(name):
    """The integers that pick something, as opposed to counting what the caller has passed."""
    pattern = r"int\d+_t (index|axis|dtype|first|second|kind|mode|which|flags|group|opset|\w*bytes)"
    return [position for position, parameter in enumerate(FUNCTIONS[name]) if re.fullmatch(pattern, parameter)]


@tap.each([name for name in FUNCTIONS if choices_of(name)])
def test_each_choice_out_of_range(name):
    parameters = FUNCTIONS[name]
    for position in choices_of(name):
        for value in (-99, -(2**31), *(() if "bytes" in parameters[position] else (99, 2**31 - 1))):
            arguments = [plausible(other, name) for other in parameters]
            arguments[position] = number(parameters[position], value)
            code, message = call(name, *arguments)
            assert code and message, (parameters[position], value)


@tap.each(re.findall(r"BK_API [\w ]+ \*?(\w+)\((?:const )?bk_\w+ \*", HEADER))
def test_a_call_that_cannot_fail_takes_any_handle(name):
    function = library[name]
    function.restype = ctypes.c_char_p if re.search(rf"char \*{name}", HEADER) else ctypes.c_int32
    for handle in (None, sample("bk_attrs")):
        assert not function(handle, ctypes.c_uint64())


if __name__ == "__main__":
    tap.main()
