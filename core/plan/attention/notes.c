#include "core/plan/attention/notes.h"

static void destroy_stage(void *object) {
    Stage *stage = object;
    release(stage->before);
    for (int i = 0; i < COUNT_OF(stage->inputs); i++)
        release(stage->inputs[i].tensor);
    free(stage);
}

Stage *stage_new(Scope *scope, StageKind kind, Stage *before) {
    static const ObjectKind stage_kind = {"stage", destroy_stage};
    Stage *stage = scope->error ? NULL : scope_own(scope, object_new(&stage_kind, sizeof *stage));
    if (stage) {
        stage->kind = kind;
        stage->before = retain(before);
        stage->length = before ? before->length + 1 : 1;
        stage->first_node = before ? before->first_node : 0;
        stage->grad_mode = scope->context->modes[BK_MODE_GRAD];
    }
    return stage;
}

const Stage *stage_find(const Stage *last, StageKind kind) {
    while (last && last->kind != kind)
        last = last->before;
    return last;
}

void reading_take(ReadTensor *reading, Tensor *tensor) {
    *reading = (ReadTensor){retain(tensor), tensor->storage ? tensor->storage->version : 0};
}

bool reading_holds(ReadTensor reading) {
    return !reading.tensor || !reading.tensor->storage || reading.tensor->storage->version == reading.version;
}

static const Tensor *root_of(const Tensor *x) { return x->base && x->base->storage == x->storage ? x->base : x; }
static uint64_t history_of(const Tensor *x) { return x->node ? x->node->sequence : 0; }

static void note_remove(Spotter *spotter, int position) {
    Note *note = &spotter->notes[position];
    release(note->root);
    release(note->storage);
    release(note->stage);
    memmove(note, note + 1, (size_t)(--spotter->note_count - position) * sizeof *note);
}

void notes_clear(Spotter *spotter) {
    while (spotter->note_count)
        note_remove(spotter, spotter->note_count - 1);
}

// Whether only the note, and the handle that it holds, still show its storage.
static bool is_unreachable(const Note *note) {
    return reference_count(note->root) == 1 && reference_count(note->storage) <= 2;
}

void note_add(Spotter *spotter, Tensor *result, Stage *stage) {
    for (int i = spotter->note_count - 1; i >= 0; i--)
        if (spotter->notes[i].storage == result->storage || is_unreachable(&spotter->notes[i]))
            note_remove(spotter, i);
    if (spotter->note_count == MOST_NOTES)
        note_remove(spotter, 0);
    const Tensor *root = root_of(result);
    stage->result = spec_of(result);
    stage->first_node = stage->first_node ? stage->first_node : history_of(root);
    spotter->notes[spotter->note_count++] =
        (Note){retain(root), retain(result->storage), result->storage->version, history_of(root), retain(stage)};
}

static const Note *note_find(const Spotter *spotter, const Tensor *x) {
    for (const Note *note = spotter->notes; note < spotter->notes + spotter->note_count; note++)
        if (note->storage == x->storage)
            return note->version == x->storage->version && !storage_is_pinned(x->storage) ? note : NULL;
    return NULL;
}

const Stage *stage_of_storage(const Spotter *spotter, const Tensor *x) {
    const Note *note = note_find(spotter, x);
    return note ? note->stage : NULL;
}

// A detached handle, or one that a custom function has given a history, shows the same values with another gradient.
static bool has_noted_history(const Note *note, const Tensor *x) {
    if (!note->node)
        return !needs_grad(x);
    return root_of(x) == note->root && history_of(note->root) == note->node && needs_grad(x) && !x->requires_grad;
}

Stage *stage_of_scores(Scope *scope, const Spotter *spotter, const Tensor *x) {
    const Note *note = note_find(spotter, x);
    if (!note || note->stage->kind < STAGE_PRODUCT || note->stage->length == MOST_STAGES || x->rank < 2)
        return NULL;
    const Spec *noted = &note->stage->result;
    const bool fits = covers_storage(x) && x->shape[x->rank - 1] == noted->shape[noted->rank - 1] &&
                      x->shape[x->rank - 2] == noted->shape[noted->rank - 2];
    const bool grad_mode = scope->context->modes[BK_MODE_GRAD];
    return fits && note->stage->grad_mode == grad_mode && (!grad_mode || has_noted_history(note, x)) ? note->stage
                                                                                                     : NULL;
}
