# The Julia suites under the long-term release.
suites=(tests/julia/*.t tests/julia/test_*.py)
export BRIKI_JULIA=${BRIKI_TOOLS:-$PWD/.tools}/julia-1.10/bin/julia

prepare() { install_julia 1.10.10 && precompile_package "$BRIKI_JULIA"; }

why_unavailable() { [[ -x $BRIKI_JULIA ]] || echo "Julia 1.10 is not installed"; }
