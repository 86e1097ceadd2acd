// What main.c asks of a runtime. Each has a file of its own, and exits on an error.
#pragma once

enum { SIDE = 224, PIXELS = 3 * SIDE * SIDE, CLASSES = 1000 };

void load(const char *path, int threads);
void classify(float *image, float *scores);
