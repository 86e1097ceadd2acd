source "$(dirname "$0")/setup.sh"
cd "$root"

need_python test
build library "$@"
"$BRIKI_PYTHON" scripts/bind_ops.py
PYTHONPATH=python "$BRIKI_PYTHON" scripts/list_ops.py
