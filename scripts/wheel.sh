source "$(dirname "$0")/setup.sh"
cd "$root"

build
[[ -f build/lib/libbriki_cuda.so ]] || say "CUDA's headers were not found, so this wheel will have no GPU support"
need_venv demo
"$tools/venv/bin/python" -m pip wheel -q --disable-pip-version-check --no-deps --wheel-dir "${1:-dist}" .
ls -sh "${1:-dist}"/briki-*.whl
