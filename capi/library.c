// Versions, handles, errors and texts.
#include "capi/check.h"

struct bk_text {
    Object object;
    Text text;
};

static void destroy_text(void *object) {
    text_free(&((bk_text *)object)->text);
    free(object);
}

static const ObjectKind text_kind = {"text", destroy_text};

bk_error *hand_over_text(Text *text, bk_text **handle) {
    bk_text *made = text->failed ? NULL : object_new(&text_kind, sizeof *made);
    if (!made) {
        text_free(text);
        return out_of_memory();
    }
    made->text = *text;
    *handle = made;
    return NULL;
}

const char *bk_text_chars(const bk_text *text) { return object_is(text, &text_kind) ? text_chars(&text->text) : ""; }

const char *bk_version(void) { return BK_VERSION; }
int32_t bk_abi_version(void) { return BK_ABI_VERSION; }

void bk_retain(void *handle) { retain(handle); }
void bk_release(void *handle) { release(handle); }

bk_error *bk_error_new(int32_t code, const char *message) {
    return fail(code > 0 ? code : BK_ERROR_CALLBACK, "%s", message ? message : "");
}

int32_t bk_error_code(const bk_error *error) { return is_error(error) ? error->code : 0; }
const char *bk_error_message(const bk_error *error) { return is_error(error) ? error->message : ""; }
