// Row maps of the forms that plans make.
#pragma once

#include "tests/backend/harness/harness.h"

typedef enum { ROWS_NORM, ROWS_NORM_GRADIENT, ROWS_SOFTMAX, ROWS_ROLLED_WINDOWS, ROW_FORM_COUNT } RowForm;

extern const char *const row_form_names[ROW_FORM_COUNT];

// Fills `map` for `images` of 6 by 4 rows, and gives the job, which points to it.
Job row_map_job(Map *map, RowForm form, DType dtype, int64_t images, int64_t length);
