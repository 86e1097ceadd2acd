#include "core/io/stream.h"

bool stream_has(Stream *stream, int64_t count) {
    return REQUIRE(stream->scope, count >= 0 && stream->at >= 0 && count <= stream->end - stream->at, BK_ERROR_FORMAT,
                   "the file is truncated or damaged: its data ends too soon");
}

bool stream_skip(Stream *stream, int64_t count) {
    if (!stream_has(stream, count))
        return false;
    stream->at += count;
    return true;
}

bool stream_read(Stream *stream, void *to, int64_t count) {
    const int64_t at = stream->at, room = sizeof stream->buffer;
    if (!stream_skip(stream, count))
        return false;
    if (stream->memory) {
        memcpy(to, stream->memory + at, (size_t)count);
        return true;
    }
    if (count > room)
        return scope_check(stream->scope, file_read(stream->file, at, to, (size_t)count));
    if (at < stream->buffer_start || at + count > stream->buffer_end) {
        stream->buffer_start = at;
        stream->buffer_end = MIN(at + room, stream->end);
        if (!scope_check(stream->scope, file_read(stream->file, at, stream->buffer, (size_t)(stream->buffer_end - at))))
            return false;
    }
    memcpy(to, stream->buffer + (at - stream->buffer_start), (size_t)count);
    return true;
}

uint64_t stream_number(Stream *stream, int bytes) {
    uint64_t number = 0;
    return stream_read(stream, &number, bytes) ? number : 0;
}
