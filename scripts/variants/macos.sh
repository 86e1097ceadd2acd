# The library and two C examples, cross-linked for both of macOS's processors. Nothing here can run them.
suites=(tests/install/inspect_macos.py)

prepare() {
    [[ -z $(why_unavailable) ]] || return 0
    source scripts/macos.sh
    need_packages llvm
    local target processor prefix
    for target in aarch64:neon x86_64:avx512; do
        processor=${target%:*}
        need_macos_toolchain "$processor"
        prefix=${BRIKI_TOOLS:-$PWD/.tools}/macos/$processor
        # One set of kernels stands for all. Zig has a cache of its own.
        CCACHE_DISABLE=1 build cc="$prefix/bin/cc" dependencies="$prefix" isas=${target#*:} \
            build="build/macos/$processor" library examples/{classify,lenet}
    done
}

why_unavailable() { command -v micromamba >/dev/null || echo "macOS's libffi and zlib are fetched with micromamba"; }
