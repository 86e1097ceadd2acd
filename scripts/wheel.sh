source "$(dirname "$0")/setup.sh"
cd "$root"

need_sysroot
build bundle
[[ -f build/bundle/libbriki_cuda.so ]] || say "CUDA's headers were not found, so this wheel will have no GPU support"
need_venv wheel
PATH=$tools/venv/bin:$PATH
untagged=$(mktemp -d)
trap 'rm -rf "$untagged"' EXIT
# An isolated build would not see the CUDA headers that are on PYTHONPATH.
python -m pip wheel -q --disable-pip-version-check --no-deps --no-build-isolation --wheel-dir "$untagged" .
# This fails if the wheel needs more than the sysroot's glibc, and otherwise gives it the name that PyPI asks for.
auditwheel repair --only-plat --wheel-dir "${1:-dist}" "$untagged"/*.whl
ls -sh "${1:-dist}"/briki-*.whl
