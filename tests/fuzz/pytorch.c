// Fuzzes the reader of PyTorch's files.
#include "tests/fuzz/checkpoint.h"

#define WRITE(literal) fwrite(literal, 1, sizeof(literal) - 1, file)

// After "L" comes a bare pickle, so that a mutation need not also mend the rest. It may use the storage "0" of 6
// floats.
static void write_input(const uint8_t *data, size_t size) {
    if (!size || data[0] != 'L') {
        fwrite(data, 1, size, file);
        return;
    }
    WRITE("\x80\2\x8a\n\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\3.N.");
    WRITE("(U\7storagectorch\nFloatStorage\nU\0010U\3cpuK\6tQ0");
    fwrite(data + 1, 1, size - 1, file);
    WRITE(".]U\0010a.\6\0\0\0\0\0\0\0abcdefghijklmnopqrstuvwx");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) { return fuzz_checkpoint(data, size, write_input); }
