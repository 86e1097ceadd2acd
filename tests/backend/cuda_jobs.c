// Compares each kind of CUDA kernel with the reference. An argument picks the cases whose names contain it.
#include "tests/backend/cuda/cases.h"

int main(int argument_count, char **arguments) {
    require_backend("cuda");
    static Case *cases[MAX_CASES];
    static Trial *trials[MAX_CASES];
    const int count = make_cases(argument_count > 1 ? arguments[1] : NULL, cases);
    for (int i = 0; i < count; i++) // all are prepared first, so that they compile together
        trials[i] = trial_new(&cases[i]->job);
    for (int i = 0; i < count; i++)
        trial_check(trials[i], "%s", cases[i]->name);
    return tap_done();
}
