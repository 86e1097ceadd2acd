// Briki, through a compiled model.
#include <briki.h>
#include <stdio.h>
#include <stdlib.h>

#include "startup.h"

static bk_model *model;

static void check(bk_error *error) {
    if (!error)
        return;
    fprintf(stderr, "%s\n", bk_error_message(error));
    exit(1);
}

void load(const char *path, int threads) {
    check(bk_threads_set(threads));
    check(bk_model_open(path, "cpu", &model));
}

void classify(float *image, float *scores) {
    check(bk_model_predict(NULL, model, image, PIXELS * sizeof *image, scores, CLASSES * sizeof *scores));
}
