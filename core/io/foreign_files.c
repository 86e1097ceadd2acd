// Telling what a file is that is not what it should be.
#include <string.h>

#include "core/io/file.h"

#define LOAD_INSTEAD "PyTorch's files hold weights, which load opens (in C, bk_dict_load), but no graph"
#define DOWNLOAD_AGAIN "The download probably failed"

static const struct {
    const char *start, *kind, *cure;
} kinds[] = {
    {"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`"},
    {"PK\3\4", "a zip archive", LOAD_INSTEAD},
    {"\x80\2", "a Python pickle", LOAD_INSTEAD},
    {"\x80\3", "a Python pickle", LOAD_INSTEAD},
    {"\x80\4", "a Python pickle", LOAD_INSTEAD},
    {"\x80\5", "a Python pickle", LOAD_INSTEAD},
    {"<!DOCTYPE", "an HTML page", DOWNLOAD_AGAIN},
    {"<!doctype", "an HTML page", DOWNLOAD_AGAIN},
    {"<html", "an HTML page", DOWNLOAD_AGAIN},
    {"<?xml", "an XML document", DOWNLOAD_AGAIN},
    {"{\"", "a JSON document", "Name the file that holds the weights"},
    {"{\n", "a JSON document", "Name the file that holds the weights"},
    {"\x1f\x8b", "compressed with gzip", "Unpack it first"},
    {"\x89HDF", "an HDF5 file", "Export the model to ONNX or safetensors"},
    {"GGUF", "a GGUF file", "Look for the model's safetensors weights"},
    {"\x93NUMPY", "a NumPy array", "Open it with numpy.load"},
};

bk_error *file_refuse_foreign(const void *start, size_t count, const char *wanted) {
    const char *bytes = start;
    if (count == 0)
        return fail(BK_ERROR_FORMAT, "it is empty, not %s", wanted);
    if (count > 9 && memcmp(bytes + 4, "\0\0\0\0{\"", 6) == 0)
        return fail(BK_ERROR_FORMAT, "it is a safetensors file, not %s", wanted);
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (count >= strlen(kinds[i].start) && memcmp(bytes, kinds[i].start, strlen(kinds[i].start)) == 0)
            return fail(BK_ERROR_FORMAT, "it is %s, not %s. %s", kinds[i].kind, wanted, kinds[i].cure);
    return NULL;
}
