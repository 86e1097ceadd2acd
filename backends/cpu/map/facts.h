// What is known of a value in a floating lane before the map runs.
#pragma once

#include "backends/map.h"

typedef struct {
    double low, high;  // unless it is NaN
    bool is_whole;     // likewise
    bool is_number;    // never NaN
    uint32_t exact_in; // a bit for each type that a cast to would change nothing
    // It only scales a result that is rounded to 8 bits, so an error of one part in ten thousand will do.
    bool is_coarse;
} Facts;

// See AccessPattern for `first_came_from`.
void find_facts(const Map *map, DType first_came_from, Facts *facts);

static inline bool is_byte(DType dtype) { return dtype == BK_U8 || dtype == BK_I8; }
static inline bool lies_within(const Facts *facts, double low, double high) {
    return facts->low >= low && facts->high <= high;
}
static inline bool fits_integer_type(const Facts *facts, DType dtype) {
    return lies_within(facts, (double)dtype_lowest(dtype), (double)dtype_highest(dtype));
}

// Then a clip is a minimum and a maximum.
static inline bool has_ordered_bounds(const Facts *facts, const Instruction *clip) {
    return facts[clip->b].is_number && facts[clip->c].is_number && facts[clip->b].high <= facts[clip->c].low;
}

static inline bool gives_truth(int code) { return code >= CODE_EQ && code <= CODE_OR; }
