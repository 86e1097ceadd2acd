"""The peak memory of attention and its gradient, fused and spelled out, for 6 heads of 64 features in f32.

`PYTHONPATH=python:. python tests/bench/attention.py`
"""

import gc

import briki
from briki.nn import functional as F
from tests.bench.tables import markdown

HEADS, FEATURES = 6, 64
TOKENS = (256, 1024, 4096)


def spelled_out(q, k, v):
    return (q @ k.mT * FEATURES**-0.5).softmax(-1) @ v


def peak_megabytes(attend, tokens, wrap=lambda step: step):
    """With the inputs and their gradients."""
    gc.collect()
    briki.cuda.reset_peak_memory_stats("cpu")
    before = briki.cuda.memory_allocated("cpu")
    inputs = [briki.randn(1, HEADS, tokens, FEATURES, requires_grad=True) for _ in "qkv"]
    wrap(lambda q, k, v: attend(q, k, v).sum().backward())(*inputs)
    return f"{(briki.cuda.max_memory_allocated('cpu') - before) / 1e6:,.0f}"


def main():
    forms = {
        "`scaled_dot_product_attention`": {"attend": F.scaled_dot_product_attention},
        "Spelled out, compiled": {"attend": spelled_out, "wrap": briki.compile},
        "Spelled out, eager": {"attend": spelled_out},
    }
    rows = [[name, *(peak_megabytes(tokens=tokens, **form) for tokens in TOKENS)] for name, form in forms.items()]
    print(markdown(["MB, by tokens", *(f"{tokens:,}" for tokens in TOKENS)], rows))


if __name__ == "__main__":
    main()
