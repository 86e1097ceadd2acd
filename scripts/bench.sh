source "$(dirname "$0")/setup.sh"
source "$(dirname "$0")/julia.sh"

# What the page's tables need beyond the Python peers. A table that lacks its need fails alone.
need_page_extras() {
    need_packages dataset-fashion-mnist openmpi-bin libopenmpi-dev
    need_julia '' || say "there is no Julia"
    export BRIKI_ONNXRUNTIME=${BRIKI_ONNXRUNTIME:-$tools/onnxruntime}
    [[ -d $BRIKI_ONNXRUNTIME/include ]] && return
    say "installing ONNX Runtime's C library in $BRIKI_ONNXRUNTIME"
    micromamba create -q -y -p "$BRIKI_ONNXRUNTIME" --override-channels -c conda-forge 'onnxruntime-cpp=1.24.*=*cpu*' >&2 ||
        say "set BRIKI_ONNXRUNTIME to a prefix that has it"
}

need_peers
[[ -n ${BRIKI_PYTHON:-} ]] || need_requirements "$tools/peers" bench
need_python test
need_packages g++ # for torch.compile
build
export PYTHONPATH=$root:$PYTHONPATH
[[ ${1:-} == page ]] || exec "$BRIKI_PYTHON" -m tests.bench.compare "$@"

if [[ " $* " =~ \ (--cpu|c-start|serving|accuracy|ranks|julia)\  ]]; then
    need_page_extras
    build # again, for MPI's plug-in
    build examples/throughput
fi
exec "$BRIKI_PYTHON" -m tests.bench.page "${@:2}"
