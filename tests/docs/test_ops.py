"""The pages on ops say what the library does and what its source holds."""

import difflib
import re
import runpy
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]


def test_the_table_is_current():
    found = runpy.run_path(str(ROOT / "scripts/list_ops.py"))["page"](tap.DEVICE)
    changes = difflib.unified_diff((ROOT / "docs/ops.md").read_text().splitlines(), found.splitlines(), n=0)
    assert not (text := "\n".join(changes)), f"run ./dev generate, or mend the backend:\n{text}"


def test_the_walk_through_quotes_the_source():
    patterns = (
        "core/ops/*.c",
        "core/launch/jobs.c",
        "backends/job.h",
        "python/briki/nn/functional/*.py",
        "tests/ops/*.py",
    )
    source = "".join("".join(path.read_text().split()) for pattern in patterns for path in ROOT.glob(pattern))
    page = (ROOT / "docs/adding-a-layer.md").read_text()
    quotes = re.findall(r"^(?:```c|<!-- not run -->\n```python)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(quotes) >= 3
    for quote in quotes:
        assert "".join(quote.split()) in source, f"this is not in the source:\n{quote}"


def test_the_walk_through_names_the_backends_lines():
    rows = re.findall(
        r"^\| `(backends/\S+)` \| `(.*?)` \|", (ROOT / "docs/adding-a-layer.md").read_text(), re.MULTILINE
    )
    assert len(rows) == 3
    for path, line in rows:
        assert line in (ROOT / path).read_text(), f"{path} lacks {line}"


if __name__ == "__main__":
    tap.main()
