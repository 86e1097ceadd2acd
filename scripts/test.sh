source "$(dirname "$0")/setup.sh"
source "$(dirname "$0")/julia.sh"
cd "$root"
shopt -s nullglob

usage() {
    cat <<'END'
usage: ./dev test [--on VARIANT,...|all] [--built] [--verbose] [SUITE...]

  SUITE      the start of a path under tests/, such as `ops` or `backend/pool` (default: all)
  --on       the ways to run them, from scripts/variants (default: native, and unless BRIKI_DEVICE is set also avx2,
             portable and cuda). One that this machine cannot run is skipped, unless it is named: then it fails
  --built    install and build nothing: for a machine that was handed build/
  --verbose  print every test

  BRIKI_DEVICE          the device to test (default: cpu)
  BRIKI_REQUIRE_PEERS   if 1, install PyTorch and ONNX Runtime, and fail a test that would be skipped without them
  BRIKI_JULIA           the Julia to test (default: the one on the PATH, or else one that this installs)
END
}

variants=(native) named='' built='' verbose='' wanted=()
[[ -n ${BRIKI_DEVICE:-} ]] || variants+=(avx2 portable cuda)
while (($#)); do
    case $1 in
    --on) named=${2:?--on needs a value} && shift ;;
    --built) built=1 ;;
    --verbose | -v) verbose=1 ;;
    --help | -h) usage && exit ;;
    -*) usage >&2 && exit 2 ;;
    *) wanted+=("${1#tests/}") ;;
    esac
    shift
done
if [[ $named == all ]]; then
    mapfile -t variants < <(basename -s .sh scripts/variants/*.sh)
    named=''
elif [[ $named ]]; then
    IFS=, read -ra variants <<<"$named"
fi

is_suite() { [[ $1 != tests/bench/* && $1 != tests/fixtures/* && $1 != tests/fuzz/*.c && $1 != tests/support/* ]]; }

is_wanted() {
    local prefix
    for prefix in "${wanted[@]:-}"; do
        [[ $1 == "tests/$prefix"* || ${1/\/test_//} == "tests/$prefix"* ]] && return
    done
    return 1
}

# Prints the variant's suites as "path" or "path@variant", having built them.
list_suites() (
    source scripts/variant.sh "$1"
    chosen=() targets=()
    for suite in "${suites[@]}"; do
        if is_suite "$suite" && is_wanted "$suite"; then chosen+=("$suite"); fi
        if [[ $suite == *.c && ${chosen[*]: -1} == "$suite" ]]; then targets+=("$folder/${suite%.c}"); fi
    done
    ((${#chosen[@]})) || return 0
    [[ $built ]] || prepare "${targets[@]}" >&2
    if reason=$(why_unavailable) && [[ $reason ]]; then
        [[ -z $named ]] || die "cannot test on $1: $reason"
        chosen=(unavailable)
    fi
    for suite in "${chosen[@]}"; do
        if [[ $1 == native ]]; then echo "$suite"; else echo "$suite@$1"; fi
    done
)

if [[ -z $built ]]; then
    need_packages abigail-tools ccache perl g++ qemu-user dataset-fashion-mnist openmpi-bin libopenmpi-dev
    [[ ${BRIKI_REQUIRE_PEERS:-} != 1 ]] || need_peers
    need_python test
    build
fi
export BRIKI_PYTHON=${BRIKI_PYTHON:-python3}

list=$(mktemp)
trap 'rm -f "$list"' EXIT
for variant in "${variants[@]}"; do
    [[ -f scripts/variants/$variant.sh ]] || die "there is no variant '$variant' in scripts/variants"
    list_suites "$variant" >>"$list"
done
mapfile -t runs <"$list"
((${#runs[@]})) || die "no suite under tests/ starts with: ${wanted[*]}"

if [[ ${runs[*]} == *julia* ]] && ! need_julia "$built"; then
    untested="Julia was NOT TESTED, as there is none here. Put Julia 1.10 or later on the PATH"
    [[ ${BRIKI_REQUIRE_PEERS:-} != 1 && ${wanted[*]} != *julia* ]] || die "$untested"
    trap 'rm -f "$list"; say "$untested"' EXIT
fi

if prove --version >/dev/null 2>&1; then
    prove --timer --failures --comments --jobs "$cores" ${verbose:+--verbose} --exec "bash scripts/suite.sh" "${runs[@]}"
else
    "$BRIKI_PYTHON" scripts/prove.py --jobs "$cores" ${verbose:+--verbose} --exec "bash scripts/suite.sh" "${runs[@]}"
fi
