# The suites about threads, under ThreadSanitizer.
suites=(tests/backend/pool.c tests/*/*threads*.c)
folder=build/tsan
launcher=(setarch -R) # older sanitizers cannot start under a newer kernel's address randomisation
export BRIKI_DEVICE=cpu TSAN_OPTIONS=die_after_fork=0

prepare() { build sanitize=thread isas="$(one_isa)" build="$folder" "$@"; }
