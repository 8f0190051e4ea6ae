// As much of NVIDIA's driver as Triton's launcher calls. It hands each launch to Python.

#include <cuda.h>

typedef void (*Listener)(const unsigned* grid_block_shared, void** parameters);
static Listener listener;
static int shared_bytes;

extern "C" void listen_to_launches(Listener own, int card_shared_bytes) {
  listener = own;
  shared_bytes = card_shared_bytes;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void** parameters, void**) {
  listener(&config->gridDimX, parameters);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)address = pointer;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes : 1024;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

// Handles only have to be other than null.
#define GIVES_HANDLE(name, Handle, ...)                      \
  CUresult name(Handle* handle __VA_OPT__(, ) __VA_ARGS__) { \
    *handle = (Handle) & listener;                           \
    return CUDA_SUCCESS;                                     \
  }
GIVES_HANDLE(cuCtxGetCurrent, CUcontext)
GIVES_HANDLE(cuModuleLoadData, CUmodule, const void*)
GIVES_HANDLE(cuModuleGetFunction, CUfunction, CUmodule, const char*)

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
