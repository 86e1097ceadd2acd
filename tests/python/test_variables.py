"""Which globals and enclosing variables a compiled function notices."""

import gc
import weakref

import briki
from tests.support import tap
from tests.support.device import ones


def script(source, **variables):
    """The globals of a script that defines `function`."""
    scope = {"briki": briki, **variables}
    exec(source, scope)
    return scope


MAKERS = {"a tensor": lambda n: ones(1) * n, "a tuple": lambda n: (n,)}


@tap.each(MAKERS)
def test_a_new_object_at_a_dead_ones_address(make):
    scope = script("function = briki.compile(lambda x: x * (scale[0] if type(scale) is tuple else scale))")
    for number in range(1, 20):
        scope["scale"] = None
        scope["scale"] = make(number)
        tap.equal(scope["function"](ones(1)), [number])


READERS = {
    "in a comprehension": "function = briki.compile(lambda x: [x * scale for _ in 'a'][0])",
    "in an inner function": "function = briki.compile(lambda x: (lambda: x * scale)())",
    "under a decorator": "function = briki.compile(briki.no_grad()(lambda x: x * scale))",
}


@tap.each(READERS)
def test_a_global_that_is_read(source):
    scope = script(source)
    for number in (2, 3):
        scope["scale"] = number
        tap.equal(scope["function"](ones(1)), [number])


def test_a_global_with_the_name_of_a_method_does_not_matter():
    scope = script("function = briki.compile(lambda: optimizer.step())")
    scope["optimizer"] = briki.optim.SGD([ones(1, requires_grad=True)])
    for number in range(6):
        scope["step"] = number
        scope["function"]()
    assert "host code: skipped" in scope["function"].explain()


def test_a_replaced_model_is_let_go():
    scope = script("function = briki.compile(lambda x: model(x))", model=briki.nn.ReLU())
    scope["function"](ones(1))
    watcher = weakref.ref(scope.pop("model"))
    gc.collect()
    assert watcher() is None


if __name__ == "__main__":
    tap.main()
