// Attention's scale is a plain number to the fused op, and a buffer to checkpoints.
#include "core/onnx/import/model.h"

Tensor *add_mirror(Loader *loader, Tensor *on_host) {
    Scope *scope = loader->scope;
    OnnxModel *model = loader->model;
    Tensor *buffer = model_keep(loader, clone_tensor(scope, on_host));
    Version *version = scope_own(scope, version_watching(scope, buffer));
    if (scope->error)
        return NULL;
    scope_own(&model->memory, retain(version));
    scope_check_memory(scope, !model->memory.error && ARRAY_PUSH(&model->mirrors, (Mirror){on_host, buffer, version}));
    return scope->error ? NULL : buffer;
}

static void follow_buffer(Scope *outer, Mirror *mirror, Device *host) {
    Scope scope;
    scope_nest(&scope, outer);
    Tensor *copy = cast(&scope, to_device(&scope, mirror->buffer, host), mirror->on_host->dtype);
    uint64_t now = 0, before = 0;
    if (REQUIRE(&scope, element_count(copy) == 1, BK_ERROR_SHAPE, "a buffer that held one number has the shape %s",
                SHAPE_TEXT(copy))) {
        tensor_read(&scope, copy, &now);
        tensor_read(&scope, mirror->on_host, &before);
    }
    if (now != before) // other threads may be reading it
        call_op_in_place(&scope, op_find("copy"), TENSORS(mirror->on_host, copy), NO_ATTRS);
    scope_check(outer, scope_close(&scope));
}

void refresh_mirrors(Scope *scope, const OnnxModel *model) {
    for (int i = 0; i < model->mirrors.count && !scope->error; i++) {
        Mirror *mirror = &model->mirrors.items[i];
        if (mirror->buffer->device == &meta_device)
            continue;
        capture_split_for(scope, mirror->buffer, "reads a tensor's values");
        capture_depends_on(scope, mirror->version);
        const uint64_t version = version_value(mirror->version);
        if (version == mirror->seen)
            continue;
        Observer *paused = capture_pause(scope);
        const int64_t grad = mode_swap(scope, BK_MODE_GRAD, 0);
        follow_buffer(scope, mirror, model->host);
        mode_swap(scope, BK_MODE_GRAD, grad);
        capture_resume(scope, paused);
        if (!scope->error)
            mirror->seen = version;
    }
}
