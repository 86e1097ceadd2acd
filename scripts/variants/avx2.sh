# The AVX2 kernels, which a CPU with AVX-512 would not pick.
suites=(tests/backend/*.c)
export BRIKI_DEVICE=cpu BRIKI_CPU_ISA=avx2

why_unavailable() { grep -qw avx2 /proc/cpuinfo || echo "this CPU has no AVX2"; }
