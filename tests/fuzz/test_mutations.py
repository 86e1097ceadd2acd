"""The Python fuzz targets on their first inputs, and on seeded mutations of them, without a fuzzer."""

import random

from tests.fuzz.readers import MUTATORS, SEEDS, TARGETS
from tests.support import tap


@tap.each(list(TARGETS))
def test_only_clean_refusals(name):
    draws = random.Random(0)
    for seed in SEEDS[name]():
        TARGETS[name](seed)
        for _ in range(30):
            TARGETS[name](MUTATORS[name](seed, draws))
            at = draws.randrange(len(seed))
            TARGETS[name](seed[:at] + bytes([draws.choice(seed)]) + seed[at + draws.randrange(3) :])


if __name__ == "__main__":
    tap.main()
