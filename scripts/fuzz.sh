source "$(dirname "$0")/setup.sh"
cd "$root"

seconds=600
if [[ ${1:-} =~ ^[0-9]+$ ]]; then seconds=$1 && shift; fi
mapfile -t known < <(basename -s .c tests/fuzz/*.c)
known+=(objects structure)
(($#)) || set -- "${known[@]}"

need_packages clang libclang-rt-dev libcjson-dev
need_python fuzz
export PYTHONPATH=$PYTHONPATH:$root
for target; do
    [[ " ${known[*]} " == *" $target "* ]] || die "there is no fuzz target '$target': choose from ${known[*]}"
    fuzzer=("$BRIKI_PYTHON" tests/fuzz/readers.py run "$target") built=(library)
    if [[ -f tests/fuzz/$target.c ]]; then
        fuzzer=(setarch -R "build/fuzz/$target") # older sanitizers need fixed addresses on a newer kernel
        built+=("fuzz/$target")
    fi
    build "${built[@]}"
    corpus=build/fuzz/corpus/$target
    mkdir -p "$corpus"
    "$BRIKI_PYTHON" tests/fuzz/readers.py seed "$target" "$corpus"
    "${fuzzer[@]}" "$corpus" -max_total_time="$seconds" -timeout=60 -artifact_prefix="build/fuzz/$target-"
done
