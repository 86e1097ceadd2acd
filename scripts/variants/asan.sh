# The C suites under AddressSanitizer and UndefinedBehaviorSanitizer.
suites=(tests/*/*.c)
folder=build/asan
launcher=(setarch -R) # older sanitizers cannot start under a newer kernel's address randomisation
export BRIKI_DEVICE=cpu ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1

prepare() { build sanitize=address,undefined isas="$(one_isa)" build="$folder" "$@"; }
