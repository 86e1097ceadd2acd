"""Runs the examples of README.md and docs/.

A page's `python` blocks run in order, as one script. Each `c` block that has a `main` is compiled and run, beside
a `classifier.onnx` from a 3 x 224 x 224 image to 1000 scores. A block after the line `<!-- not run -->` is left out.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import briki
from briki import nn
from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
PAGES = [page for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))) if page.exists()]


def blocks(page, language):
    """Each block's first line, counted from 0, and its text."""
    text = page.read_text()
    found = re.finditer(rf"^(<!-- not run -->\n+)?```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, match.start(2)), match[2]) for match in found if not match[1]]


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout[-1000:]}{done.stderr[-2000:]}"


@tap.each({page.name: page for page in PAGES if blocks(page, "python")})
def test_python(page):
    script = ""
    for line, code in blocks(page, "python"):
        script += "\n" * (line - script.count("\n")) + code  # so that a traceback gives the page's line numbers
    for name in re.findall(r"^(?:import|from) (torch\w*|onnx\w*|safetensors|mpi4py)\b", script, re.MULTILINE):
        tap.peer(name)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, page.name).write_text(script)
        run([sys.executable, page.name], folder)


@tap.each({f"{page.name}:{line}": code for page in PAGES for line, code in blocks(page, "c") if " main(" in code})
def test_c(code):
    if not shutil.which("cc"):
        tap.skip("there is no C compiler")
    library = ROOT / "build/lib"
    flags = ["-Wall", "-Werror", f"-I{ROOT}/capi", f"-L{library}", f"-Wl,-rpath,{library}", "-lbriki", "-lm"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "example.c").write_text(code)
        classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
        briki.onnx.export(classifier, briki.zeros(1, 3, 224, 224), Path(folder, "classifier.onnx"))
        run(["cc", "example.c", "-o", "example", *flags], folder)
        run(["./example"], folder)


def anchors(page):
    """What GitHub makes of the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@tap.each({page.name: page for page in PAGES})
def test_links_lead_to_files_and_headings(page):
    missing = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            missing.append(f"{path}#{anchor}")
    assert not missing, missing


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


if __name__ == "__main__":
    tap.main()
