# The NEON kernels, cross-compiled and emulated.
suites=(tests/backend/*.c)
folder=build/neon
launcher=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
export BRIKI_DEVICE=cpu

prepare() {
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    build cc=aarch64-linux-gnu-gcc build="$folder" "$@"
}
