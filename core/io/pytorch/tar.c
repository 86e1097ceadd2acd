#include "core/io/pytorch/tar.h"

enum { BLOCK_BYTES = 512, SIZE_AT = 124, SIZE_DIGITS = 12, MAGIC_AT = 257 };

bool is_tar(const char *start) { return memcmp(start + MAGIC_AT, "ustar", strlen("ustar")) == 0; }

bool tar_seek(Stream *stream, const char *name) {
    char header[BLOCK_BYTES];
    while (stream_read(stream, header, BLOCK_BYTES) && is_tar(header)) {
        header[SIZE_AT + SIZE_DIGITS] = '\0';
        const int64_t size = strtoll(header + SIZE_AT, NULL, 8);
        if (!stream_has(stream, size))
            return false;
        if (strcmp(header, name) == 0) {
            stream->end = stream->at + size;
            return true;
        }
        stream->at += round_up(size, BLOCK_BYTES);
    }
    return false;
}
