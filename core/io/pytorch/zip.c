#include "core/io/pytorch/zip.h"

#include <zlib.h>

// The layouts are those of PKWARE's APPNOTE.TXT, section 4.3.
#define END_RECORD "PK\5\6"
#define END_LOCATOR_64 "PK\6\7"
#define END_RECORD_64 "PK\6\6"
#define DIRECTORY_ENTRY "PK\1\2"
#define MEMBER_HEADER "PK\3\4"

enum {
    SIGNATURE_BYTES = 4,
    END_RECORD_BYTES = 22,
    END_LOCATOR_BYTES = 20,
    MAX_COMMENT_BYTES = 65535,
    FIELD_64 = 1,          // the extra field that holds the numbers over 32 bits
    STORED = 0,            // a method, as is Z_DEFLATED
    ENCRYPTED = 1,         // a flag
    PIECE_BYTES = 1 << 18, // which is still in cache for its checksum
};

typedef struct {
    int64_t size, packed_size, header_at;
    uint32_t checksum;
    int method, flags;
} ZipMember;

struct ZipArchive {
    Stream stream;
    int64_t unread; // members do not overlap, so together they have no more packed bytes than the file
    Dict *names;    // its strings are in the order of `members`
    ZipMember *members;
};

static bool expect(Stream *stream, bool condition, const char *fault) {
    return REQUIRE(stream->scope, condition, BK_ERROR_FORMAT, "the file is truncated or damaged: %s", fault);
}

// Leaves the stream after the signature.
static bool has_record_at(Stream *stream, int64_t at, const char *signature) {
    char found[SIGNATURE_BYTES];
    stream->at = MIN(MAX(at, 0), stream->end);
    return at >= 0 && stream_read(stream, found, SIGNATURE_BYTES) && memcmp(found, signature, SIGNATURE_BYTES) == 0;
}

static int64_t number_after(Stream *stream, int skipped, int bytes) {
    stream_skip(stream, skipped);
    return (int64_t)stream_number(stream, bytes);
}

// Moves to the directory, and gives the number of its entries.
static int64_t seek_directory(Stream *stream) {
    const int64_t last = stream->end - END_RECORD_BYTES, first = MAX(last - MAX_COMMENT_BYTES, 0);
    int64_t end = last;
    while (end >= first && !has_record_at(stream, end, END_RECORD))
        end--;
    if (!expect(stream, end >= first, "its zip archive has no directory"))
        return 0;
    int64_t count = number_after(stream, 6, 2), start = number_after(stream, 4, 4);
    if (has_record_at(stream, end - END_LOCATOR_BYTES, END_LOCATOR_64) &&
        expect(stream, has_record_at(stream, number_after(stream, 4, 8), END_RECORD_64),
               "its zip64 record is missing")) {
        count = number_after(stream, 28, 8);
        start = number_after(stream, 8, 8);
    }
    stream->at = start;
    return count;
}

static void read_extra_fields(Stream *stream, int64_t bytes, ZipMember *member) {
    const int64_t end = stream->at + bytes;
    while (stream->at + 4 <= end && !stream->scope->error) {
        const int64_t field = number_after(stream, 0, 2), length = number_after(stream, 0, 2),
                      next = stream->at + length;
        int64_t *const numbers[] = {&member->size, &member->packed_size, &member->header_at};
        for (int i = 0; i < COUNT_OF(numbers) && field == FIELD_64; i++)
            if (*numbers[i] == UINT32_MAX)
                *numbers[i] = number_after(stream, 0, 8);
        stream->at = next;
    }
    stream->at = end;
}

// `name` has room for any name.
static ZipMember read_entry(Stream *stream, char *name) {
    ZipMember member = {0};
    expect(stream, has_record_at(stream, stream->at, DIRECTORY_ENTRY), "its zip directory ends too soon");
    member.flags = (int)number_after(stream, 4, 2);
    member.method = (int)number_after(stream, 0, 2);
    member.checksum = (uint32_t)number_after(stream, 4, 4);
    member.packed_size = number_after(stream, 0, 4);
    member.size = number_after(stream, 0, 4);
    const int64_t name_bytes = number_after(stream, 0, 2), extra_bytes = number_after(stream, 0, 2);
    const int64_t comment_bytes = number_after(stream, 0, 2);
    member.header_at = number_after(stream, 8, 4);
    name[stream_read(stream, name, name_bytes) ? name_bytes : 0] = '\0';
    read_extra_fields(stream, extra_bytes, &member);
    stream_skip(stream, comment_bytes);
    expect(stream, member.size >= 0 && member.size < INT64_MAX / 2, "a member's size is out of range");
    return member;
}

ZipArchive *zip_open(Scope *scope, const InputFile *file) {
    enum { SMALLEST_ENTRY = 46, NAME_BYTES = UINT16_MAX + 1 };
    ZipArchive *zip = scope_allocate(scope, 1, sizeof *zip);
    if (!zip)
        return NULL;
    *zip = (ZipArchive){{scope, 0, file->size, file}, file->size, scope_own(scope, dict_new())};
    const int64_t count = seek_directory(&zip->stream);
    expect(&zip->stream, count >= 0 && count <= MIN(file->size / SMALLEST_ENTRY, INT_MAX / 4),
           "its zip directory claims too many members");
    zip->members = scope_allocate(scope, (size_t)count, sizeof *zip->members);
    char *name = scope_allocate(scope, 2, NAME_BYTES), *folder = name ? name + NAME_BYTES : NULL;
    for (int64_t i = 0; i < count && folder && !scope->error; i++) {
        const ZipMember member = read_entry(&zip->stream, name);
        const size_t length = strcspn(name, "/") + 1;
        if (!i)
            memcpy(folder, name, length);
        if (name[length - 1] && memcmp(name, folder, length) == 0 &&
            scope_check(scope, dict_set_string(zip->names, name + length, "")))
            zip->members[zip_find(zip, name + length)] = member;
    }
    return scope->error ? NULL : zip;
}

int zip_find(const ZipArchive *zip, const char *name) { return dict_string_position(zip->names, name); }

int64_t zip_size(const ZipArchive *zip, int member) { return zip->members[member].size; }

typedef struct {
    z_stream zlib;
    int64_t unread;
    Bytef packed[1 << 14];
} Inflater;

static bool inflate_piece(Stream *stream, Inflater *inflater, Bytef *to, uInt count) {
    z_stream *zlib = &inflater->zlib;
    zlib->next_out = to;
    zlib->avail_out = count;
    while (zlib->avail_out && !stream->scope->error) {
        if (!zlib->avail_in) {
            zlib->next_in = inflater->packed;
            zlib->avail_in = (uInt)MIN(inflater->unread, (int64_t)sizeof inflater->packed);
            inflater->unread -= zlib->avail_in;
            if (!stream_read(stream, inflater->packed, zlib->avail_in))
                break;
        }
        const int status = inflate(zlib, Z_NO_FLUSH);
        scope_check_memory(stream->scope, status != Z_MEM_ERROR);
        expect(stream, status == Z_OK || (status == Z_STREAM_END && !zlib->avail_out), "a member cannot be unpacked");
    }
    return !stream->scope->error;
}

void zip_read(ZipArchive *zip, int number, void *to) {
    const ZipMember *member = &zip->members[number];
    Stream *stream = &zip->stream;
    REQUIRE(stream->scope, (member->method == STORED || member->method == Z_DEFLATED) && !(member->flags & ENCRYPTED),
            BK_ERROR_UNSUPPORTED, "its archive is encrypted, or compressed in a way that PyTorch's are not");
    expect(stream, has_record_at(stream, member->header_at, MEMBER_HEADER), "a member is not where the directory says");
    const int64_t name_bytes = number_after(stream, 22, 2);
    stream_skip(stream, name_bytes + number_after(stream, 0, 2));
    const bool is_packed = member->method != STORED;
    Inflater inflater = {.unread = member->packed_size};
    if (!stream_has(stream, member->packed_size) ||
        !expect(stream, (zip->unread -= member->packed_size) >= 0, "its members overlap") ||
        !scope_check_memory(stream->scope, !is_packed || inflateInit2(&inflater.zlib, -MAX_WBITS) == Z_OK))
        return;
    uLong checksum = 0;
    for (int64_t done = 0; done < member->size && !stream->scope->error; done += PIECE_BYTES) {
        const uInt count = (uInt)MIN(member->size - done, PIECE_BYTES);
        Bytef *piece = (Bytef *)to + done;
        if (is_packed ? inflate_piece(stream, &inflater, piece, count) : stream_read(stream, piece, count))
            checksum = crc32(checksum, piece, count);
    }
    if (is_packed)
        inflateEnd(&inflater.zlib);
    // PyTorch can be told to leave checksums out.
    REQUIRE(stream->scope, !member->checksum || checksum == member->checksum, BK_ERROR_FORMAT,
            "it is damaged: the CRC of %.200s is wrong", zip->names->strings.items[number].name);
}
