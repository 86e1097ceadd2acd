source "$(dirname "$0")/setup.sh"

need_peers
need_python test
build
exec "$BRIKI_PYTHON" "$root/tests/bench/compare.py" "$@"
