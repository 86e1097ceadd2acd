#include "core/plan/ir/log.h"

static void put(Log *log, const void *bytes, size_t count) { text_add_bytes(&log->bytes, bytes, count); }

static void take(LogReader *reader, void *bytes, size_t count) {
    memcpy(bytes, reader->log->bytes.chars + reader->position, count);
    reader->position += count;
}

static void put_map(Log *log, const Map *map) {
    const size_t axes = (size_t)map->rank * sizeof(int64_t);
    put(log, map, offsetof(Map, shape) + axes);
    for (int i = 0; i < map_operand_count(map); i++)
        put(log, &map->operands[i], offsetof(Operand, strides) + axes);
    put(log, map->code, (size_t)map->length * sizeof(Instruction));
}

static void take_map(LogReader *reader, Map *map) {
    memset(map, 0, sizeof *map);
    take(reader, map, offsetof(Map, shape));
    const size_t axes = (size_t)map->rank * sizeof(int64_t);
    take(reader, map->shape, axes);
    for (int i = 0; i < map_operand_count(map); i++)
        take(reader, &map->operands[i], offsetof(Operand, strides) + axes);
    take(reader, map->code, (size_t)map->length * sizeof(Instruction));
}

static void put_job(Log *log, const Job *job) {
    put(log, job, job_key_bytes(job));
    for (int i = 0; i < job->map_count; i++)
        put_map(log, &job->maps[i]);
}

static bool take_job(LogReader *reader, Job *job) {
    take(reader, job, JOB_HEADER_BYTES);
    take(reader, (char *)job + JOB_HEADER_BYTES, job_key_bytes(job) - JOB_HEADER_BYTES);
    if (!job->map_count)
        return true;
    if (!ARRAY_RESERVE(&reader->maps, job->map_count))
        return false;
    for (int i = 0; i < job->map_count; i++)
        take_map(reader, &reader->maps.items[i]);
    job->maps = reader->maps.items;
    return true;
}

void log_add_call(Log *log, const Submission *submission, const char *origin) {
    const Job *job = submission->job;
    const CallHeader header = {submission->device,
                               origin,
                               submission->binding_count,
                               job ? job_input_count(job) : submission->read_count,
                               job ? 0 : (int32_t)(submission->external_bytes - sizeof(Object)),
                               submission->recordable};
    put(log, &header, sizeof header);
    log->call_count++;
    if (job) {
        put_job(log, job);
        log->flops += job_flops(job);
        return;
    }
    put(log, &submission->external->object + 1, (size_t)header.external_bytes);
    if (ARRAY_PUSH(&log->externals, submission->external))
        retain(submission->external);
    else
        log->bytes.failed = true;
}

void log_add_use(Log *log, Use use) { put(log, &use, sizeof use); }

void log_add_value(Log *log, Value value) {
    // A slot may be part of a storage of any size.
    const int64_t facts[] = {value.role, (intptr_t)value.device, value.role == ROLE_SLOT ? 0 : (int64_t)value.bytes};
    put(log, facts, sizeof facts);
    if ((value.role != ROLE_TEMPORARY && !ARRAY_PUSH(&log->ports, log->values.count)) ||
        !ARRAY_PUSH(&log->values, value))
        log->bytes.failed = true;
}

bool logs_are_equal(const Log *a, const Log *b) {
    return a->bytes.length == b->bytes.length &&
           memcmp(text_chars(&a->bytes), text_chars(&b->bytes), a->bytes.length) == 0;
}

bool log_copy(const Log *log, Log *copy) {
    *copy = (Log){.call_count = log->call_count, .number_count = log->number_count, .flops = log->flops};
    put(copy, text_chars(&log->bytes), log->bytes.length);
    bool fits = !copy->bytes.failed;
    for (int i = 0; i < log->externals.count && fits; i++)
        if ((fits = ARRAY_PUSH(&copy->externals, log->externals.items[i])))
            retain(log->externals.items[i]);
    for (int i = 0; i < log->values.count && fits; i++)
        fits = ARRAY_PUSH(&copy->values, log->values.items[i]);
    for (int i = 0; i < log->ports.count && fits; i++)
        fits = ARRAY_PUSH(&copy->ports, log->ports.items[i]);
    return fits;
}

void log_free(Log *log) {
    for (int i = 0; i < log->externals.count; i++)
        release(log->externals.items[i]);
    text_free(&log->bytes);
    free(log->externals.items);
    free(log->values.items);
    free(log->ports.items);
    *log = (Log){0};
}

bool log_read_call(LogReader *reader) {
    if (reader->calls_read++ >= reader->log->call_count)
        return false;
    CallHeader *header = &reader->header;
    take(reader, header, sizeof *header);
    memset(&reader->job, 0, job_key_bytes(&reader->job)); // the rest was never written
    reader->job.maps = NULL;
    reader->external = header->external_bytes ? reader->log->externals.items[reader->externals_read++] : NULL;
    reader->position += (size_t)header->external_bytes;
    reader->failed =
        (!reader->external && !take_job(reader, &reader->job)) || !ARRAY_RESERVE(&reader->uses, header->use_count + 1);
    if (!reader->failed)
        take(reader, reader->uses.items, (size_t)header->use_count * sizeof(Use));
    return !reader->failed;
}

void log_reader_free(LogReader *reader) {
    free(reader->maps.items);
    free(reader->uses.items);
}
