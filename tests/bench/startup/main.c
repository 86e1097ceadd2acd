// Loads a classifier, and runs it again and again. It prints the monotonic clock after loading and after the first
// result, the best time of a later run, the resident memory in the end and at its peak, and the scores.
//
//     startup MODEL.onnx THREADS
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "startup.h"

enum { RUNS = 20 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static long status_bytes(const char *field) {
    FILE *status = fopen("/proc/self/status", "r");
    long kibibytes = 0;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtol(line + strlen(field), NULL, 10);
    if (status)
        fclose(status);
    return kibibytes * 1024;
}

int main(int count, char **arguments) {
    static float image[PIXELS], scores[CLASSES];
    if (count != 3)
        return fprintf(stderr, "usage: %s MODEL.onnx THREADS\n", arguments[0]), 2;
    for (int i = 0; i < PIXELS; i++)
        image[i] = (float)(i * 37 % 101) / 50 - 1;

    load(arguments[1], (int)strtol(arguments[2], NULL, 10));
    const double loaded = now();
    classify(image, scores);
    const double first = now();
    double best = 1e9;
    for (int run = 0; run < RUNS; run++) {
        const double start = now();
        classify(image, scores);
        const double seconds = now() - start;
        best = seconds < best ? seconds : best;
    }
    printf("%.6f %.6f %.6f %ld %ld\n", loaded, first, best, status_bytes("VmRSS:"), status_bytes("VmHWM:"));
    for (int i = 0; i < CLASSES; i++)
        printf("%.9g ", scores[i]);
    return 0;
}
