"""The Julia package, from a git URL into an empty depot with no registry or network."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import julia, tap

REGISTRY = 'name = "Empty"\nuuid = "4c0d5e52-6f0b-4f57-9d0e-3f1a8c7b2e11"\n[packages]\n'
TRAINING = """
using Briki
model, x, y = Dense(2 => 2), Float32[1 0; 0 1], [2, 1]
optimizer = Adam(model, 0.1)
for _ in 1:50
    step!(optimizer, model, gradient(m -> logitcrossentropy(m(x), y), model)[1])
end
println(pathof(Briki), " ", Array(onecold(model(x))))
"""


def publish(repository):
    """A repository with the working tree's package, committed or not."""
    shutil.copytree(julia.ROOT / "julia", repository / "julia", ignore=shutil.ignore_patterns("Manifest.toml"))
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Briki"],
    ):
        subprocess.run(["git", *words], cwd=repository, check=True, capture_output=True)
    return repository.as_uri()


def test_it_installs_trains_and_passes_pkg_test():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (registry := folder / "depot/registries/Empty").mkdir(parents=True)
        (registry / "Registry.toml").write_text(REGISTRY)
        settings = {"JULIA_DEPOT_PATH": f"{folder}/depot:", "JULIA_PKG_OFFLINE": "true", "JULIA_PKG_SERVER": ""}
        settings |= {"HOME": folder, "BRIKI_LIBRARY": None, "LD_LIBRARY_PATH": julia.ROOT / "build/lib"}

        def run(code):
            return julia.run(julia.command("-e", code, project=folder / "project"), folder, **settings)

        run(f'using Pkg; Pkg.add(url = "{publish(folder / "briki")}", subdir = "julia")')
        source, labels = run(TRAINING).strip().split(" ", 1)
        assert source.startswith(f"{folder}/depot/packages/Briki/") and labels == "[2, 1]", (source, labels)
        report = run('using Pkg; Pkg.test("Briki"; io = stdout, test_args = ["files", "optimizers"])')
        assert "\nok 8 " in report and "not ok" not in report, report


if __name__ == "__main__":
    tap.main()
