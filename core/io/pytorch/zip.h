// The members of a zip archive. Only zlib helps here: Debian 12's minizip misreads archives over 4 GB, and libzip and
// libarchive would bring OpenSSL or libxml2 into the wheel.
#pragma once

#include "core/io/stream.h"
#include "core/tensor/dict.h"

typedef struct ZipArchive ZipArchive;

// The scope owns it, and `file` must outlive it. Null if the scope fails.
ZipArchive *zip_open(Scope *scope, const InputFile *file);

// A member's number, or -1. PyTorch puts all members in one folder of any name, which `name` leaves out.
int zip_find(const ZipArchive *zip, const char *name);
int64_t zip_size(const ZipArchive *zip, int member);
// Unpacks a member, once only, and checks its checksum. A failure is that of the archive's scope.
void zip_read(ZipArchive *zip, int number, void *to);
