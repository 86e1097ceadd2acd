source "$(dirname "$0")/setup.sh"
cd "$root"

need_packages abigail-tools
need_python test
build
exec "$BRIKI_PYTHON" -m scripts.baseline
