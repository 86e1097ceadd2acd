// How a scatter joins each element of its source with the one that is already in its place.
#pragma once

// The values of Job.accumulate. The extremes pass NaN on.
typedef enum { SCATTER_REPLACE, SCATTER_ADD, SCATTER_MUL, SCATTER_MAX, SCATTER_MIN } ScatterMode;
