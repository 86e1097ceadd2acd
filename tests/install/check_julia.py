"""The Julia package, from a git URL into an empty depot with no registry or network."""

import contextlib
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
println(Briki.libbriki, " ", Array(onecold(model(x))))
"""


class Depot:
    def __init__(self, folder):
        self.folder, self.repository = folder, folder / "briki"
        (registry := folder / "depot/registries/Empty").mkdir(parents=True)
        (registry / "Registry.toml").write_text(REGISTRY)
        self.settings = {"JULIA_DEPOT_PATH": f"{folder}/depot:", "JULIA_PKG_OFFLINE": "true", "JULIA_PKG_SERVER": ""}
        self.settings |= {"JULIA_PKG_PRECOMPILE_AUTO": "0", "BRIKI_LIBRARY": None, "LD_LIBRARY_PATH": None}
        listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=julia.ROOT, text=True)
        for name in listed.splitlines():
            if (julia.ROOT / name).is_file():
                (self.repository / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(julia.ROOT / name, self.repository / name)

    def without_tools(self):
        (empty := self.folder / "empty").mkdir()
        self.settings |= {"PATH": empty, "CC": None}

    def run(self, code, *options):
        command = julia.command(*options, "-e", code, project=self.folder / "project")
        return julia.run(command, self.folder, **self.settings)

    def add(self):
        """Commits the working tree's files, and gives what Pkg threw, if anything."""
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "Briki"]):
            subprocess.run(["git", *words], cwd=self.repository, check=True, capture_output=True)
        adding = f'Pkg.add(url = "{self.repository.as_uri()}", subdir = "julia")'
        return self.run(f"using Pkg; try {adding} catch error showerror(stdout, error) end")

    def library_that_trains(self, *options):
        library, labels = self.run(TRAINING, *options).strip().split(" ", 1)
        assert labels == "[2, 1]", labels
        return library


@contextlib.contextmanager
def empty_depot():
    with tempfile.TemporaryDirectory() as name:
        yield Depot(Path(name))


def test_it_builds_its_library_trains_and_passes_pkg_test():
    with empty_depot() as depot:
        assert not (failure := depot.add()), failure
        assert depot.library_that_trains().startswith(f"{depot.folder}/depot/packages/Briki/")
        report = depot.run('using Pkg; Pkg.test("Briki"; io = stdout, test_args = ["files", "optimizers"])')
        assert "\nok 8 " in report and "not ok" not in report, report


def test_without_a_compiler_adding_it_says_the_cure():
    with empty_depot() as depot:
        depot.without_tools()
        failure = depot.add()
        assert "lacks cc, scons and protoc-c" in failure and "apt-get install gcc" in failure, failure


def test_an_installed_library_needs_no_compiler():
    with empty_depot() as depot:
        depot.without_tools()
        depot.settings["LD_LIBRARY_PATH"] = julia.ROOT / "build/lib"
        assert not (failure := depot.add()), failure
        assert depot.library_that_trains("--compiled-modules=no") == "libbriki.so"


def test_the_tarball_needs_no_compiler():
    with empty_depot() as depot:
        subprocess.run([julia.ROOT / "dev", "artifact", depot.folder / "dist"], check=True, capture_output=True)
        shutil.copy(depot.folder / "dist/Artifacts.toml", depot.repository / "julia")
        depot.without_tools()
        assert not (failure := depot.add()), failure
        assert depot.library_that_trains("--compiled-modules=no").startswith(f"{depot.folder}/depot/artifacts/")


if __name__ == "__main__":
    tap.main()
