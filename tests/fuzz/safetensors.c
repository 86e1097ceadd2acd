// Fuzzes the reader of safetensors files.
#include "tests/fuzz/checkpoint.h"

// An input that starts with JSON is a header, a NUL and the values, so that a mutation need not also mend the length.
static void write_input(const uint8_t *data, size_t size) {
    if (size && data[0] == '{') {
        const uint64_t length = strnlen((const char *)data, size);
        const size_t skipped = length + (length < size);
        fwrite(&length, sizeof length, 1, file);
        fwrite(data, 1, length, file);
        data += skipped;
        size -= skipped;
    }
    fwrite(data, 1, size, file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) { return fuzz_checkpoint(data, size, write_input); }
