# The ways to install, each into a fresh place outside the checkout. Those from a git URL build everything
# again, which takes seconds because ccache has the objects.
suites=(tests/install/check_*.py)
export BRIKI_DEVICE=cpu

prepare() {
    need_packages cmake git python3-venv
    need_venv wheel
    need_sysroot
    build
    build bundle
}
