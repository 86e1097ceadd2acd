# The kernels for an x86-64 CPU without AVX2.
suites=(tests/backend/*.c)
export BRIKI_DEVICE=cpu BRIKI_CPU_ISA=portable

why_unavailable() { [[ $(uname -m) == x86_64 ]] || echo "the portable kernels are not built for $(uname -m)"; }
