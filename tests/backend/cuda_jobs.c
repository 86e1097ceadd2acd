// Compares each kind of CUDA kernel with the reference. An argument picks the cases whose names contain it, and a
// second one, --own, leaves out all that would run cuDNN or cuBLASLt.
#include "tests/backend/cuda/cases.h"

static bool multiplies_bf16(void) {
    Text description = {0};
    test_device()->backend->describe(test_device(), &description);
    const char *capability = strstr(text_chars(&description), "capability ");
    const bool is_recent = !capability || strtol(capability + strlen("capability "), NULL, 10) >= 8;
    text_free(&description);
    return is_recent;
}

int main(int argument_count, char **arguments) {
    require_backend("cuda");
    static Case *cases[MAX_CASES];
    static Trial *trials[MAX_CASES];
    const int count = make_cases(argument_count > 1 ? arguments[1] : NULL, cases);
    const bool own = argument_count > 2 && strcmp(arguments[2], "--own") == 0;
    for (int i = 0; i < count; i++) { // all are prepared first, so that they compile together
        cases[i]->job.modes.deterministic |= own && cases[i]->job.modes.tune; // so that no library is timed
        trials[i] = trial_new(&cases[i]->job);
    }
    for (int i = 0; i < count; i++) {
        const char *algorithm = trial_algorithm(trials[i]);
        const bool is_beyond_card = cases[i]->needs_tensor_cores && !multiplies_bf16();
        if (is_beyond_card)
            tap_skip(cases[i]->name, "this card has no tensor cores for bf16");
        if (is_beyond_card || (own && (strstr(algorithm, "cudnn") || strstr(algorithm, "cublas"))))
            trial_free(trials[i]);
        else
            trial_check(trials[i], "%s%s%s", cases[i]->name, own ? ": " : "", own ? algorithm : "");
    }
    return tap_done();
}
