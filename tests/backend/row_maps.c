// Row maps on the device under test, against the reference.
#include "tests/backend/harness/row_maps.h"

int main(void) {
    static const int64_t lengths[] = {2, 7, 49, 96, 250, 1028};
    for (int i = 0; i < COUNT_OF(lengths); i++)
        for (RowForm form = 0; form < ROW_FORM_COUNT; form++) {
            const DType dtype = BK_F32 + (i + form) % 4;
            Map map;
            const Job job = row_map_job(&map, form, dtype, 1 + 3000 / lengths[i] / (1 + i % 2 * 9), lengths[i]);
            Trial *trial = trial_new(&job);
            if (form == ROWS_NORM) // the sum replaces its first term
                trial->buffers[map.input_count].same_as = 0;
            trial_check(trial, "%s %s %s", row_form_names[form], dtype_name(dtype), SHAPE_TEXT(&map));
        }
    return tap_done();
}
