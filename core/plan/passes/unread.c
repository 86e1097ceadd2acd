// Computing only the part of a value that is read, as when a classifier reads one token of a transformer's last block.
// The value shrinks to that part. Its writer then reads less too, so the saving passes on to earlier steps.
#include "core/plan/passes/passes.h"

enum { LEAST_SAVING = 4 }; // a smaller one may cost more in lost fusions than it gains

// In each `period` bytes of a value, those from `start` to `end`.
typedef struct {
    int64_t period, start, end;
} Part;

// Where a map's operand or a job's view lies in its value.
typedef struct {
    Use *use;
    Operand *operand;
    View *view; // if it is no operand
    int rank;
    int64_t size, *shape, *strides;
} Place;

static Place place_of(const Step *step, int position) {
    bool writes;
    Use *use = step_use(step, position, &writes);
    if (step->map_count) {
        Map *map = &step->maps->map;
        Operand *operand = &map->operands[position];
        const int64_t size = operand->kind == OPERAND_MEMORY ? dtype_size(operand->dtype) : 1;
        return (Place){use, operand, NULL, map->rank, size, map->shape, operand->strides};
    }
    View *view = (View *)&step->job.views[position];
    return (Place){use, NULL, view, view->rank, dtype_size(view->dtype), view->shape, view->strides};
}

static void set_alignment(const Place *place, int alignment) {
    if (place->operand)
        place->operand->alignment = (uint8_t)alignment;
    else
        place->view->alignment = (int16_t)alignment;
}

static void move_place(const Place *place, int64_t bytes) {
    place->use->arg.integer += bytes;
    const int known = place->operand ? place->operand->alignment : place->view->alignment;
    set_alignment(place, known ? 1 << __builtin_ctzll((uint64_t)bytes | (uint64_t)known) : 0);
}

// ---- Finding the part ----

// Widens the part to hold the place. It becomes the whole period if the place wraps around that.
static void cover(Part *part, const Place *place) {
    int64_t span[2] = {place->use->arg.integer % part->period, place->use->arg.integer % part->period + place->size};
    for (int axis = 0; axis < place->rank; axis++) {
        const int64_t step = place->strides[axis] * place->size;
        if (step % part->period)
            span[step > 0] += step * (place->shape[axis] - 1);
    }
    const bool wraps = span[0] < 0 || span[1] > part->period;
    part->start = wraps ? 0 : MIN(part->start, span[0]);
    part->end = wraps ? part->period : MAX(part->end, span[1]);
}

static bool is_small(Part part) { return (part.end - part.start) * LEAST_SAVING <= part.period; }

static Part part_read(const Ir *ir, int number, int64_t size, int64_t period) {
    const Value *value = &ir->values.items[number];
    Part part = {period, period, 0};
    for (int i = 1; i < value->accesses.count && is_small(part); i++) {
        const Step *reader = &ir->steps.items[value->accesses.items[i].step];
        if (reader->external)
            return (Part){period, 0, period};
        for (int position = 0; position < step_use_count(reader); position++) {
            bool writes;
            if (step_use(reader, position, &writes)->value == number) {
                const Place place = place_of(reader, position);
                cover(&part, &place);
                if (place.size != size) // its strides may not survive the shrinking
                    return (Part){period, 0, period};
            }
        }
    }
    return part;
}

// The smallest part of an output that holds all that is read. Its period is the whole, or a step of the first reader.
static bool find_part(const Ir *ir, int writer, const Place *output, Part *best) {
    const int number = output->use->value;
    const Value *value = number < 0 ? NULL : &ir->values.items[number];
    int64_t written = output->size;
    for (int axis = 0; axis < output->rank; axis++)
        written *= output->strides[axis] > 0 ? output->shape[axis] : output->strides[axis] == 0;
    if (!value || value->role != ROLE_TEMPORARY || sole_writer(ir, number) != writer || value->accesses.count < 2 ||
        value->accesses.items[1].step <= writer || written != (int64_t)value->bytes)
        return false;
    *best = part_read(ir, number, output->size, written);
    const Step *reader = &ir->steps.items[value->accesses.items[1].step];
    int position = 0;
    for (bool writes; step_use(reader, position, &writes)->value != number;)
        position++;
    const Place first = reader->external ? (Place){0} : place_of(reader, position);
    for (int axis = 0; axis < first.rank; axis++) {
        const int64_t period = first.strides[axis] * first.size;
        if (first.shape[axis] == 1 || period < LEAST_SAVING * first.size || written % period)
            continue;
        const Part part = part_read(ir, number, output->size, period);
        if ((part.end - part.start) * (written / period) < (best->end - best->start) * (written / best->period))
            *best = part;
    }
    return is_small(*best);
}

// Takes the rest out of the value, for its writer and all its readers.
static void shrink_value(Ir *ir, int number, Part part) {
    Value *value = &ir->values.items[number];
    const int64_t kept = part.end - part.start;
    value->bytes = value->bytes / (size_t)part.period * (size_t)kept;
    for (int i = 0; i < value->accesses.count; i++) {
        const Step *step = &ir->steps.items[value->accesses.items[i].step];
        if (i && value->accesses.items[i - 1].step == value->accesses.items[i].step)
            continue;
        for (int position = 0; position < step_use_count(step); position++) {
            bool writes;
            if (step_use(step, position, &writes)->value != number)
                continue;
            const Place place = place_of(step, position);
            const int64_t offset = place.use->arg.integer;
            for (int axis = 0; axis < place.rank; axis++)
                if (place.strides[axis] * place.size % part.period == 0)
                    place.strides[axis] = place.strides[axis] * place.size / part.period * kept / place.size;
            place.use->arg.integer = 0;
            set_alignment(&place, 16);
            move_place(&place, offset / part.period * kept + offset % part.period - part.start);
        }
    }
}

// ---- Narrowing its writer ----

// The part as positions along one axis of the output, or else a period of 0.
static Part along_axis(const Place *output, int axis, Part part) {
    const int64_t step = output->strides[axis] * output->size;
    const bool fits = step > 0 && output->shape[axis] > 1 && part.period % step == 0 && part.start % step == 0 &&
                      part.end % step == 0 && output->shape[axis] * step % part.period == 0;
    return fits ? (Part){part.period / step, part.start / step, part.end / step} : (Part){0};
}

static bool narrow_map(Ir *ir, int position, Part *parts) {
    const Step *step = &ir->steps.items[position];
    Map *map = &step->maps->map;
    const Place first = place_of(step, map->input_count);
    Part range = {0};
    int axis = 0;
    while (axis < map->rank && !(range = along_axis(&first, axis, parts[0])).period)
        axis++;
    for (int i = 1; i < map->output_count && range.period; i++) {
        const Place output = place_of(step, map->input_count + i);
        const Part own = along_axis(&output, axis, parts[i]);
        range.period *= memcmp(&own, &range, sizeof own) == 0;
    }
    if (!range.period || uses_instruction(step->maps, CODE_CHECK))
        return false;
    if (range.period < map->shape[axis]) {
        if (!split_axis(map, axis, range.period))
            return false;
        axis++;
    }
    map->shape[axis] = range.end - range.start;
    for (int i = 0; i < map_operand_count(map); i++) {
        const Place place = place_of(step, i);
        if (place.operand->kind != OPERAND_SCALAR)
            move_place(&place, range.start * place.strides[axis] * place.size);
    }
    return true;
}

// The rows that remain must be evenly spaced.
static bool narrow_job(Ir *ir, int position, Part part) {
    const Step *step = &ir->steps.items[position];
    const int axis = job_record(&step->job)->row_axis;
    const Place input = place_of(step, 0), output = place_of(step, step->read_count);
    const Part range = along_axis(&output, axis, part);
    const int64_t periods = range.period ? output.shape[axis] / range.period : 0, kept = range.end - range.start;
    if (!periods || shape_product(output.shape, axis) > 1 || (periods > 1 && (kept > 1 || input.strides[axis] == 1)))
        return false;
    const Place both[] = {input, output};
    for (int i = 0; i < COUNT_OF(both); i++) {
        move_place(&both[i], range.start * both[i].strides[axis] * both[i].size);
        both[i].strides[axis] *= periods > 1 ? range.period : 1;
        both[i].shape[axis] = periods * kept;
    }
    return true;
}

void drop_unread_parts(Ir *ir) {
    for (int position = ir->steps.count - 1; position >= 0 && !ir->error; position--) {
        Step *step = &ir->steps.items[position];
        const bool is_map = step_is_map(step);
        if (!is_map && !(step_is_job(step) && job_record(&step->job)->row_axis))
            continue;
        const int first = is_map ? step->maps->map.input_count : step->read_count, count = step_use_count(step) - first;
        Part parts[MAP_MAX_OPERANDS];
        bool found = count > 0;
        for (int i = 0; i < count && found; i++) {
            const Place output = place_of(step, first + i);
            found = find_part(ir, position, &output, &parts[i]);
        }
        if (!found || !(is_map ? narrow_map(ir, position, parts) : narrow_job(ir, position, parts[0])))
            continue;
        for (int i = 0; i < count; i++)
            shrink_value(ir, place_of(step, first + i).use->value, parts[i]);
    }
    for (int position = 0; position < ir->steps.count; position++) // strides that now agree let axes merge
        if (step_is_map(&ir->steps.items[position]))
            map_normalize(&ir->steps.items[position].maps->map);
}
