// NVIDIA's libraries, opened at run time so that the plug-in loads on any machine.
#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <cufft.h>
#include <nvrtc.h>

#include "base/error.h"

// clang-format off
#define DRIVER_FUNCTIONS(F) \
    F(cuInit) F(cuDriverGetVersion) F(cuGetErrorName) F(cuGetErrorString) \
    F(cuDeviceGet) F(cuDeviceGetCount) F(cuDeviceGetName) F(cuDeviceGetAttribute) F(cuDeviceTotalMem) \
    F(cuDevicePrimaryCtxRetain) F(cuCtxPushCurrent) F(cuCtxPopCurrent) F(cuCtxSetCurrent) \
    F(cuStreamCreate) F(cuStreamSynchronize) F(cuStreamWaitEvent) \
    F(cuEventCreate) F(cuEventDestroy) F(cuEventRecord) F(cuEventSynchronize) F(cuEventQuery) \
    F(cuMemPoolCreate) F(cuMemPoolSetAttribute) F(cuMemPoolGetAttribute) F(cuMemPoolTrimTo) \
    F(cuMemAllocFromPoolAsync) F(cuMemFreeAsync) F(cuMemAlloc) F(cuMemFree) F(cuMemGetInfo) \
    F(cuFuncGetAttribute) F(cuMemGetAddressRange) F(cuLinkCreate) F(cuLinkAddData) F(cuLinkComplete) F(cuLinkDestroy) \
    F(cuMemHostAlloc) F(cuMemFreeHost) F(cuMemsetD8Async) \
    F(cuMemcpyHtoDAsync) F(cuMemcpyDtoHAsync) F(cuMemcpyDtoDAsync) \
    F(cuModuleLoadData) F(cuModuleUnload) F(cuModuleGetFunction) F(cuFuncSetAttribute) F(cuLaunchKernelEx) \
    F(cuTensorMapEncodeTiled) F(cuTensorMapEncodeIm2col) \
    F(cuStreamBeginCapture) F(cuStreamEndCapture) F(cuStreamGetCaptureInfo_v3) \
    F(cuStreamUpdateCaptureDependencies_v2) \
    F(cuGraphInstantiateWithFlags) F(cuGraphLaunch) F(cuGraphDestroy) F(cuGraphExecDestroy) \
    F(cuGraphGetNodes) F(cuGraphNodeGetType) \
    F(cuGraphKernelNodeGetParams) F(cuGraphExecKernelNodeSetParams) \
    F(cuGraphMemsetNodeGetParams) F(cuGraphExecMemsetNodeSetParams) \
    F(cuGraphMemcpyNodeGetParams) F(cuGraphExecMemcpyNodeSetParams)

#define NVRTC_FUNCTIONS(F) \
    F(nvrtcVersion) F(nvrtcGetErrorString) F(nvrtcCreateProgram) F(nvrtcCompileProgram) F(nvrtcDestroyProgram) \
    F(nvrtcGetCUBINSize) F(nvrtcGetCUBIN) F(nvrtcGetProgramLogSize) F(nvrtcGetProgramLog) \
    F(nvrtcGetPTXSize) F(nvrtcGetPTX) F(nvrtcGetNumSupportedArchs) F(nvrtcGetSupportedArchs)

#define CUDNN_FUNCTIONS(F) \
    F(cudnnGetVersion) F(cudnnGetCudartVersion) F(cudnnGetErrorString) F(cudnnGetLastErrorString) \
    F(cudnnCreate) F(cudnnSetStream) F(cudnnBackendCreateDescriptor) F(cudnnBackendDestroyDescriptor) \
    F(cudnnBackendSetAttribute) F(cudnnBackendGetAttribute) F(cudnnBackendFinalize) F(cudnnBackendExecute)

#define CUBLAS_FUNCTIONS(F) \
    F(cublasLtGetVersion) F(cublasLtGetStatusString) F(cublasLtCreate) F(cublasLtMatmul) \
    F(cublasLtMatmulDescInit_internal) F(cublasLtMatmulDescSetAttribute) \
    F(cublasLtMatrixLayoutInit_internal) F(cublasLtMatrixLayoutSetAttribute) \
    F(cublasLtMatmulPreferenceInit_internal) F(cublasLtMatmulPreferenceSetAttribute) F(cublasLtMatmulAlgoGetHeuristic)

#define CUFFT_FUNCTIONS(F) \
    F(cufftCreate) F(cufftDestroy) F(cufftSetAutoAllocation) F(cufftMakePlanMany64) F(cufftSetStream) \
    F(cufftSetWorkArea) F(cufftExecC2C) F(cufftExecZ2Z)
// clang-format on

// The headers rename some functions to their versioned symbols, and so rename these members alike.
typedef struct {
#define MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    DRIVER_FUNCTIONS(MEMBER)
    NVRTC_FUNCTIONS(MEMBER)
    CUDNN_FUNCTIONS(MEMBER)
    CUBLAS_FUNCTIONS(MEMBER)
    CUFFT_FUNCTIONS(MEMBER)
#undef MEMBER
    CUresult (*elapsed_time)(float *milliseconds, CUevent start, CUevent end);
    int driver_version, nvrtc_major, nvrtc_minor;
} Nvidia;

extern Nvidia nv;

// Each loads once, and gives the same answer ever after. The toolkit (cuDNN, NVRTC, cuBLASLt) needs no driver.
bk_error *load_driver(void);
bk_error *load_toolkit(void);
bk_error *load_cufft(void); // after the toolkit, and only for programs that have FFTs

enum { OLDEST_FOR_NEW_TOOLKITS = 75 }; // CUDA 13 and cuDNN 9.11 have dropped older cards

// Each is 0 if the driver does not say.
int card_attribute(int ordinal, CUdevice_attribute name);
int card_architecture(int ordinal); // 90 for compute capability 9.0
// Names the wheels that suit this driver and its cards.
const char *toolkit_cure(void);

// Null for success.
bk_error *driver_error(CUresult result, const char *call);
#define DRIVER(function, ...) driver_error(nv.function(__VA_ARGS__), #function)
