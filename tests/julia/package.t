#!/usr/bin/env bash
# The package's own tests, which Pkg.test runs too.

julia=${BRIKI_JULIA:-$(command -v julia)}
[[ $julia ]] || { echo "1..0 # SKIP there is no Julia" && exit; }
exec "$julia" --startup-file=no -O0 --project=julia julia/test/runtests.jl "$@"
