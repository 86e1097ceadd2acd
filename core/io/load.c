#include "core/io/load.h"

#include "core/io/pytorch/pytorch.h"
#include "core/io/safetensors.h"
#include "core/io/shards.h"
#include "core/tensor/observer.h"

bool interrupt_capture_for_file(Scope *scope) { return capture_interrupt(scope, "saves or loads a file"); }

void put_opaque(Scope *scope, const LoadOptions *options, Dict *dict, const char *name, const char *description,
                Tensor *bytes) {
    Text key = {0};
    text_add(&key, "%s%s", options->keeps_opaque ? OPAQUE_PREFIX : "", name);
    if (scope_check_memory(scope, !key.failed))
        scope_check(scope, dict_set_string(dict, text_chars(&key), description));
    text_free(&key);
    if (options->keeps_opaque)
        dict_put(scope, dict, bytes, "%s", name);
}

static Dict *load_file(Scope *scope, const char *path, const LoadOptions *options, bool may_be_index);

static Dict *load_shard(Scope *scope, const char *path, const LoadOptions *options) {
    return load_file(scope, path, options, false);
}

static void read_file(Scope *scope, const InputFile *file, const char *path, const LoadOptions *options,
                      bool may_be_index, Dict *dict) {
    char start[FILE_START_BYTES] = {0};
    if (!scope_check(scope, file_read(file, 0, start, (size_t)MIN(file->size, FILE_START_BYTES))))
        return;
    // Safetensors starts with a length, which can look like any other format's first bytes.
    const bool is_safetensors = memcmp(start + 4, "\0\0\0\0{", 5) == 0;
    const char *index = !is_safetensors && may_be_index ? shards_read_index(scope, file, start) : NULL;
    if (index)
        shards_load(scope, index, path, options, load_shard, dict);
    else if (is_safetensors || !pytorch_read(scope, file, start, options, dict))
        safetensors_read(scope, file, options, dict);
}

static Dict *load_file(Scope *scope, const char *path, const LoadOptions *options, bool may_be_index) {
    Dict *dict = scope_own(scope, dict_new());
    InputFile file;
    if (interrupt_capture_for_file(scope) && scope_check(scope, file_open(path, &file))) {
        read_file(scope, &file, path, options, may_be_index, dict);
        file_close(&file);
    }
    scope->error = error_prefix(scope->error, "cannot load %s", path);
    return scope->error ? NULL : dict;
}

Dict *checkpoint_load(Scope *scope, const char *path, const LoadOptions *options) {
    return load_file(scope, path, options, true);
}
