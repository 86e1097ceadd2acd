# The C suites, and those in Python that reach most of the core, under ASan and UBSan.
suites=(tests/*/*.c tests/{autograd,errors,fuzz,layers,ops,properties}/test_*.py
    tests/capi/test_{allocations,arguments,handles}.py
    tests/io/test_{bad_files,checkpoints,dlpack,nested_values,pytorch_files}.py
    tests/nn/test_recurrent.py tests/python/test_complex.py
    tests/plans/test_{changes,compile,held_once,rows,stale,unread}.py
    tests/onnx/test_{backend,control_flow,integer_products,quantized,quantizer,sequences_and_spectra}.py)
folder=build/asan
launcher=(setarch -R) # older sanitizers cannot start under a newer kernel's address randomisation
export BRIKI_DEVICE=cpu ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
export BRIKI_LIBRARY=$PWD/$folder/lib/libbriki.so

cxx_library() {
    local own
    own=$(dirname "${BRIKI_PYTHON:-}")/../lib/libstdc++.so.6
    if [[ -f $own ]]; then echo "$own"; else cc -print-file-name=libstdc++.so.6; fi
}

# Python frees little at exit, and PyTorch's exceptions need the C++ library loaded before the sanitizer starts.
python_launcher=("${launcher[@]}" env ASAN_OPTIONS="$ASAN_OPTIONS:detect_leaks=0"
    LD_PRELOAD="$(cc -print-file-name=libasan.so) $(cxx_library)")

prepare() {
    build fixtures
    build sanitize=address,undefined isas="$(one_isa)" build="$folder" library "$@"
}
