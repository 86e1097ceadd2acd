source "$(dirname "$0")/setup.sh"
source "$root/scripts/julia.sh"
cd "$root"

need_sysroot
build bundle
need_julia || die "this needs Julia 1.10 or later"
"$BRIKI_JULIA" --startup-file=no scripts/artifact.jl build/bundle "${1:-dist}" "${@:2}"
