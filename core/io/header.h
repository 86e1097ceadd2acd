// The JSON header of a safetensors file.
#pragma once

#include "core/io/elements.h"
#include "core/tensor/dict.h"

enum { HEADER_LENGTH_BYTES = 8 };

typedef struct {
    const char *name;
    Spec spec;
    int64_t begin, end;      // of its bytes, counted from the end of the header
    const char *tied_to;     // the name of an earlier entry that was the same tensor, or null
    const ElementType *type; // null for an unknown type, or more axes than `spec` has room for
    const char *description; // for put_opaque, unless the bytes are a tensor of Briki's as they are
} Entry;

typedef struct {
    Entry *entries;
    int count;
    const Dict *metadata; // its strings
} Header;

// Padded, so that the values which follow are aligned. Refuses what header_parse would.
void header_format(Scope *scope, const Header *header, Text *json);

// Checks everything, and that the entries tile exactly `data_bytes`. The scope owns all that the header points to.
Header header_parse(Scope *scope, const char *json, size_t length, int64_t data_bytes);

// The entries in the order of their bytes. The scope owns the list.
const Entry **entries_in_file_order(Scope *scope, const Header *header);
