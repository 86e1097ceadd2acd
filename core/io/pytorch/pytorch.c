#include "core/io/pytorch/pytorch.h"

#include "core/io/pytorch/output.h"

// Compression and overlapping views let a file stand for more than its size: this many times, plus these bytes.
enum { MAX_EXPANSION = 32, FREE_BYTES = 256 << 20 };

bool pytorch_read(Scope *scope, const InputFile *file, const char *start, const LoadOptions *options, Dict *dict) {
    TorchFormat *read_value = torch_format_of(start);
    if (!read_value)
        return false;
    TorchFile torch = {{scope, .byte_limit = MAX_EXPANSION * file->size + FREE_BYTES}, file};
    if (!(torch.keys = scope_own(scope, dict_new())))
        return true;
    Pickled *value = read_value(&torch);
    torch.heap.steps = 0; // the limit holds for the instructions, and again for the values that they stand for
    TorchOutput output = {&torch.heap, dict};
    if (!scope->error)
        (options->structured ? output_structure : output_by_path)(&output, value);
    output_read_tensors(&output, &torch, options);
    free(output.tensors.items);
    return true;
}
