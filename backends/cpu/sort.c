// A stable radix sort, from the top digit down. Each pass deals its entries into buckets that evenly divide the range
// of their keys, so it skips the bits that they share. Threads share out the rows, or else one row's first pass and
// then its buckets.
#include "backends/cpu/sort.h"

#include <stdlib.h>

enum {
    MOST_BITS = 11,
    MOST_BUCKETS = 1 << MOST_BITS,
    MOST_INSERTED = 24, // a bucket of no more entries is left to insertion sort
    MOST_PASSES = 16,   // each takes at least 5 bits off the keys' range
    LEAST_TASK_ELEMENTS = 4096,
    LEAST_SHARED_LENGTH = 1 << 15,
};

typedef int64_t Histogram[MOST_BUCKETS];

typedef struct {
    Kernel base;
    DType dtype;
    uint64_t flip; // of the keys' bits
    int64_t rows, length, k;
    bool shares_rows; // all threads work on one row at a time
    Spread spread;
    size_t histograms_at, parts_at, dealt_values_at, dealt_indices_at;
} Sort;

typedef struct {
    uint64_t low, high;
} Range;

typedef struct {
    uint64_t low;
    int shift;
    int64_t buckets;
} Digit;

// One thread's share of a first pass.
typedef struct {
    Range range;
    Histogram places;
} Part;

typedef struct {
    const Sort *kernel;
    const Launch *launch;
    int64_t row;
    // For a shared row: its first pass, and where that leaves the elements.
    Digit digit;
    char *dealt_values;
    int64_t *dealt_indices;
} Call;

static Range widen(Range range, uint64_t key) { return (Range){MIN(range.low, key), MAX(range.high, key)}; }
static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

static Digit choose_digit(Range range, int64_t count) {
    const int bits = MIN(bit_length((uint64_t)count), MOST_BITS);
    const int shift = MAX(bit_length(range.high - range.low) - bits, 0);
    return (Digit){range.low, shift, (int64_t)((range.high - range.low) >> shift) + 1};
}

static int64_t bucket_of(Digit digit, uint64_t key) { return (int64_t)((key - digit.low) >> digit.shift); }

// `to` may be `from`.
static void insertion_sort(const SortEntry *from, SortEntry *to, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const SortEntry entry = from[i];
        int64_t place = i;
        for (; place > 0 && to[place - 1].key > entry.key; place--)
            to[place] = to[place - 1];
        to[place] = entry;
    }
}

// `spare` has room for as many entries, and `histograms` has one for each pass.
static void sort_entries(SortEntry *entries, SortEntry *spare, int64_t count, Histogram *histograms) {
    if (count <= MOST_INSERTED) {
        insertion_sort(entries, entries, count);
        return;
    }
    Range range = {UINT64_MAX, 0};
    for (int64_t i = 0; i < count; i++)
        range = widen(range, entries[i].key);
    if (range.low == range.high)
        return;
    const Digit digit = choose_digit(range, count);
    int64_t *places = *histograms, largest = 0;
    memset(places, 0, (size_t)digit.buckets * sizeof *places);
    for (int64_t i = 0; i < count; i++)
        places[bucket_of(digit, entries[i].key)]++;
    for (int64_t bucket = 0, place = 0; bucket < digit.buckets; bucket++) {
        const int64_t size = places[bucket];
        places[bucket] = place;
        place += size;
        largest = MAX(largest, size);
    }
    for (int64_t i = 0; i < count; i++)
        spare[places[bucket_of(digit, entries[i].key)]++] = entries[i];
    for (int64_t bucket = 0, start = 0; largest > MOST_INSERTED && bucket < digit.buckets; start = places[bucket++])
        if (places[bucket] - start > MOST_INSERTED)
            sort_entries(spare + start, entries + start, places[bucket] - start, histograms + 1);
    insertion_sort(spare, entries, count); // finishes all small buckets at once
}

// ---- Rows ----

static const char *row_of(const Call *call) {
    const Sort *self = call->kernel;
    return (const char *)call->launch->args[0].pointer + call->row * self->length * dtype_size(self->dtype);
}

// Runs its statement for the `key` of each element `i` in a range of `values`. Common types get their own loops, in
// which `dtype` is a constant.
#define FOR_KEYS(sort, values, start, end, ...)                                                                        \
    do {                                                                                                               \
        const char *row = (values);                                                                                    \
        const uint64_t flip = (sort)->flip;                                                                            \
        if ((sort)->dtype == BK_F32)                                                                                   \
            FOR_TYPED_KEYS(BK_F32, start, end, __VA_ARGS__)                                                            \
        else if ((sort)->dtype == BK_I64)                                                                              \
            FOR_TYPED_KEYS(BK_I64, start, end, __VA_ARGS__)                                                            \
        else                                                                                                           \
            FOR_TYPED_KEYS((sort)->dtype, start, end, __VA_ARGS__)                                                     \
    } while (0)
#define FOR_TYPED_KEYS(type, start, end, ...)                                                                          \
    for (int64_t i = (start), stop = (end), dtype = (type); i < stop; i++) {                                           \
        const uint64_t key = ascending_key(row, (DType)dtype, i) ^ flip;                                               \
        __VA_ARGS__;                                                                                                   \
    }

// Stores the sorted entries of places `start` up to `end`. A value is made from its key where that holds all its
// bits, since reading it from the row would miss the cache.
static void store_places(const Call *call, const SortEntry *entries, int64_t start, int64_t end) {
    const Sort *self = call->kernel;
    const uint64_t sign = 1ULL << 63, flip = self->flip;
    const DType dtype = self->dtype;
    const int64_t size = dtype_size(dtype);
    const char *row = row_of(call);
    char *values = (char *)call->launch->args[1].pointer + call->row * self->k * size;
    int64_t *indices = (int64_t *)call->launch->args[2].pointer + call->row * self->k;
    for (int64_t place = start, stop = MIN(end, self->k); place < stop; place++, entries++) {
        const uint64_t key = entries->key ^ flip, bits = key ^ (sign | (uint64_t)((int64_t)~key >> 63));
        double value;
        memcpy(&value, &bits, sizeof value);
        indices[place] = entries->index;
        if (dtype == BK_I64)
            ((int64_t *)values)[place] = (int64_t)(key ^ sign);
        else if (dtype == BK_F32 && value != 0 && value == value)
            ((float *)values)[place] = (float)value;
        else if (dtype == BK_F64 && value != 0 && value == value)
            ((double *)values)[place] = value;
        else
            memcpy(values + place * size, row + entries->index * size, (size_t)size);
    }
}

static Histogram *histograms_of(const Call *call, int worker) {
    return (Histogram *)((char *)call->launch->workspace + call->kernel->histograms_at) +
           (ptrdiff_t)worker * MOST_PASSES;
}

static void sort_rows(void *context, int64_t task, int worker) {
    Call call = *(const Call *)context;
    const Sort *self = call.kernel;
    SortEntry *entries = (SortEntry *)call.launch->workspace + 2 * self->length * worker;
    const int64_t end = part_start(self->rows, self->spread.tasks, task + 1);
    for (call.row = part_start(self->rows, self->spread.tasks, task); call.row < end; call.row++) {
        FOR_KEYS(self, row_of(&call), 0, self->length, entries[i] = (SortEntry){key, i});
        sort_entries(entries, entries + self->length, self->length, histograms_of(&call, worker));
        store_places(&call, entries, 0, self->k);
    }
}

// ---- One long row on all threads ----

static Part *parts_of(const Call *call) { return (Part *)((char *)call->launch->workspace + call->kernel->parts_at); }
static int64_t first_of_part(const Call *call, int64_t part) {
    return part_start(call->kernel->length, call->kernel->spread.threads, part);
}

static void measure_part(void *context, int64_t part, int worker) {
    (void)worker;
    const Call *call = context;
    Range range = {UINT64_MAX, 0};
    FOR_KEYS(call->kernel, row_of(call), first_of_part(call, part), first_of_part(call, part + 1),
             range = widen(range, key));
    parts_of(call)[part].range = range;
}

static void count_part(void *context, int64_t part, int worker) {
    (void)worker;
    const Call *call = context;
    const Digit digit = call->digit;
    int64_t *counts = memset(parts_of(call)[part].places, 0, sizeof(Histogram));
    FOR_KEYS(call->kernel, row_of(call), first_of_part(call, part), first_of_part(call, part + 1),
             counts[bucket_of(digit, key)]++);
}

static void deal_part(void *context, int64_t part, int worker) {
    (void)worker;
    const Call *call = context;
    const Digit digit = call->digit;
    int64_t *places = parts_of(call)[part].places;
    char *values = call->dealt_values;
    int64_t *indices = call->dealt_indices;
    FOR_KEYS(call->kernel, row_of(call), first_of_part(call, part), first_of_part(call, part + 1), {
        const int64_t place = places[bucket_of(digit, key)]++, size = dtype_size((DType)dtype);
        memcpy(values + place * size, row + i * size, (size_t)size);
        indices[place] = i;
    });
}

// Sorts the buckets that start in this task's share of the places. They take turns in the same memory, which stays in
// cache.
static void sort_buckets(void *context, int64_t task, int worker) {
    const Call *call = context;
    const Sort *self = call->kernel;
    const int64_t *ends = parts_of(call)[self->spread.threads - 1].places;
    const int64_t first = part_start(self->k, self->spread.tasks, task);
    const int64_t end = part_start(self->k, self->spread.tasks, task + 1);
    SortEntry *entries = NULL;
    for (int64_t bucket = 0, start = 0; start < end; start = ends[bucket++]) {
        if (start < first)
            continue;
        const int64_t count = ends[bucket] - start, *indices = call->dealt_indices + start;
        entries = entries ? entries : (SortEntry *)call->launch->workspace + 2 * start;
        FOR_KEYS(self, call->dealt_values + start * dtype_size(self->dtype), 0, count,
                 entries[i] = (SortEntry){key, indices[i]});
        sort_entries(entries, entries + count, count, histograms_of(call, worker));
        store_places(call, entries, start, ends[bucket]);
    }
}

// The first pass goes into the results if they have room, since fresh memory costs more than a pass over it.
static void place_first_pass(Call *call) {
    const Sort *self = call->kernel;
    const Arg *args = call->launch->args;
    char *workspace = call->launch->workspace;
    const bool has_room = self->k == self->length;
    const int64_t first = call->row * self->length;
    call->dealt_values =
        has_room ? (char *)args[1].pointer + first * dtype_size(self->dtype) : workspace + self->dealt_values_at;
    call->dealt_indices =
        has_room ? (int64_t *)args[2].pointer + first : (int64_t *)(workspace + self->dealt_indices_at);
}

static void sort_shared_row(Call *call) {
    const Sort *self = call->kernel;
    const int threads = self->spread.threads;
    Part *parts = parts_of(call);
    parallel_for(threads, threads, measure_part, call);
    Range range = parts[0].range;
    for (int part = 1; part < threads; part++)
        range = widen(widen(range, parts[part].range.low), parts[part].range.high);
    call->digit = choose_digit(range, self->length);
    parallel_for(threads, threads, count_part, call);
    for (int64_t bucket = 0, place = 0; bucket < call->digit.buckets; bucket++)
        for (int part = 0; part < threads; part++) {
            const int64_t count = parts[part].places[bucket];
            parts[part].places[bucket] = place;
            place += count;
        }
    place_first_pass(call);
    parallel_for(threads, threads, deal_part, call);
    parallel_for(threads, self->spread.tasks, sort_buckets, call);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Sort *self = (const Sort *)kernel;
    Call call = {self, launch};
    for (; self->shares_rows && call.row < self->rows; call.row++)
        sort_shared_row(&call);
    if (!self->shares_rows)
        parallel_for(self->spread.threads, self->spread.tasks, sort_rows, &call);
    return NULL;
}

bk_error *prepare_sort(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    Sort *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->dtype = job->views[0].dtype;
    self->flip = job->largest ? UINT64_MAX : 0;
    self->rows = job->views[0].shape[0];
    self->length = job->views[0].shape[1];
    self->k = job->views[1].shape[1];
    const int threads = job->modes.threads;
    self->shares_rows = self->length >= (int64_t)LEAST_SHARED_LENGTH * MIN(self->rows, threads);
    self->spread = self->shares_rows
                       ? spread_work(threads, self->length, LEAST_TASK_ELEMENTS)
                       : spread_work((int)MIN(threads, self->rows), self->rows * self->length, LEAST_TASK_ELEMENTS);
    size_t *bytes = &self->base.workspace_bytes;
    const size_t workers = (size_t)self->spread.threads;
    reserve_bytes(bytes, (self->shares_rows ? 1 : workers) * 2 * (size_t)self->length * sizeof(SortEntry));
    self->histograms_at = reserve_bytes(bytes, workers * MOST_PASSES * sizeof(Histogram));
    self->parts_at = reserve_bytes(bytes, self->shares_rows ? workers * sizeof(Part) : 0);
    const size_t dealt = self->shares_rows && self->k < self->length ? (size_t)self->length : 0;
    self->dealt_values_at = reserve_bytes(bytes, dealt * (size_t)dtype_size(self->dtype));
    self->dealt_indices_at = reserve_bytes(bytes, dealt * sizeof(int64_t));
    self->base.run = run;
    strcpy(self->base.algorithm, "radix sort");
    *kernel = &self->base;
    return NULL;
}
