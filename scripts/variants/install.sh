# The ways to install, each into a fresh place outside the checkout. One of them builds everything again.
suites=(tests/install/check_*.py)
export BRIKI_DEVICE=cpu

prepare() {
    need_packages git python3-venv
    build
}
