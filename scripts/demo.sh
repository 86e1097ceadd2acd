source "$(dirname "$0")/setup.sh"

need_packages dataset-fashion-mnist
need_python demo
build
exec "$BRIKI_PYTHON" "$root/python/examples/fashion_mnist.py" "$@"
