"""Times LeNet from Julia: the way to its first gradient, and its compiled step beside the same one from Python.

PYTHONPATH=python:. python3 tests/bench/julia_lenet.py [rounds]
"""

import statistics
import subprocess
import sys
import time

import briki
from tests.bench.networks import lenet
from tests.bench.tables import markdown
from tests.support import julia, tap

STEPS = 10  # in one round
FIRST_GRADIENT = """
using Briki
model = Chain(Conv((5, 5), 1 => 20), MaxPool((2, 2)), Conv((5, 5), 20 => 50), MaxPool((2, 2)), flatten,
              Dense(800 => 500, relu), Dense(500 => 10)) |> device("auto")
x, y = rand(Float32, 28, 28, 1, 128), rand(1:10, 128)
Array(gradient(m -> logitcrossentropy(m(x), y), model)[1]["0.weight"])
"""
ROUNDS = f"""
include(ARGS[1])
model, x, y = lenet() |> device("auto"), rand(Float32, 28, 28, 1, 128), rand(1:10, 128)
train! = training_step(model, Adam(model, 1e-5))
while !eof(stdin)
    readline()
    println(@elapsed only([train!(x, y) for _ in 1:{STEPS}][end]))
    flush(stdout)
end
"""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def python_round():
    model = briki.nn.Sequential(*lenet(briki)).to(tap.DEVICE)
    optimizer, x, y = briki.optim.Adam(model.parameters(), 1e-5), briki.rand(128, 1, 28, 28), briki.randint(10, (128,))

    @briki.compile
    def step(images, labels):
        optimizer.zero_grad()
        loss = briki.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return lambda: [step(x.to(tap.DEVICE), y.to(tap.DEVICE)) for _ in range(STEPS)][-1].item()


def main(rounds):
    starts = [seconds(lambda: julia.run(julia.command("-O2", "-e", FIRST_GRADIENT))) for _ in range(3)]
    words = julia.command("-O2", "-e", ROUNDS, julia.ROOT / "julia/examples/lenet.jl")
    run, pairs = python_round(), []
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        for _ in range(rounds + 1):
            print(file=child.stdin, flush=True)
            pairs.append((float(child.stdout.readline()), seconds(run)))
    own, other = (1000 * statistics.median(times) / STEPS for times in zip(*pairs[1:]))
    rows = [
        ["From starting Julia to the first gradient, once precompiled", f"{statistics.median(starts):.2f} s"],
        ["A compiled training step from Julia", f"{own:.2f} ms"],
        ["The same from Python", f"{other:.2f} ms"],
    ]
    print(markdown(["LeNet on 128 images", "time"], rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
