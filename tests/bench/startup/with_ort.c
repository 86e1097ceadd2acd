// ONNX Runtime, with its default options.
#include <onnxruntime_c_api.h>
#include <stdio.h>

#include "startup.h"

static const OrtApi *ort;
static OrtSession *session;
static OrtMemoryInfo *memory;
static char *input_name, *output_name;

static void check(OrtStatus *status) {
    if (!status)
        return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

void load(const char *path, int threads) {
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtAllocator *allocator;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "startup", &environment));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, threads));
    check(ort->CreateSession(environment, path, options, &session));
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->SessionGetInputName(session, 0, allocator, &input_name));
    check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
}

static OrtValue *wrap(float *data, size_t count, const int64_t *shape, size_t rank) {
    OrtValue *value;
    check(ort->CreateTensorWithDataAsOrtValue(memory, data, count * sizeof *data, shape, rank,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
    return value;
}

void classify(float *image, float *scores) {
    OrtValue *input = wrap(image, PIXELS, (int64_t[]){1, 3, SIDE, SIDE}, 4);
    OrtValue *output = wrap(scores, CLASSES, (int64_t[]){1, CLASSES}, 2);
    check(ort->Run(session, NULL, (const char *[]){input_name}, (const OrtValue *[]){input}, 1,
                   (const char *[]){output_name}, 1, &output));
    ort->ReleaseValue(input);
    ort->ReleaseValue(output);
}
