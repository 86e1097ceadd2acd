// Finding a member of a tar archive, whose bytes lie there as they are.
#pragma once

#include "core/io/stream.h"

bool is_tar(const char *start); // takes FILE_START_BYTES

// Narrows a stream over the whole archive to the member with that name. False if there is none.
bool tar_seek(Stream *stream, const char *name);
