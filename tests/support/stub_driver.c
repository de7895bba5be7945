/* A libcuda.so.1 with no GPU behind it. It loads any kernel and runs none, but it refuses the
 * launches that a real driver would. Device memory is torch's meta device, whose addresses are
 * offsets from 0, so an address of the host is easy to tell. */

#include <cuda.h>
#include <stdlib.h>

#define FIRST_HOST_ADDRESS (1ull << 40)
#define DEFAULT_SHARED_BYTES (48 << 10)

struct CUfunc_st {
    int max_shared_bytes;
};

/* Python sets the first two, and reads the third. */
int stub_shared_bytes, stub_capability;
long stub_num_launches;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    if (!function || !parameters || config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
    if (config->gridDimY > 65535 || config->gridDimZ > 65535) return CUDA_ERROR_INVALID_VALUE;
    if (config->sharedMemBytes > function->max_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        int is_early = config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        if (is_early && stub_capability < 90) return CUDA_ERROR_NOT_SUPPORTED;
    }
    stub_num_launches++;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *found, CUpointer_attribute attribute, CUdeviceptr address) {
    *(CUdeviceptr *)found = address;
    return address < FIRST_HOST_ADDRESS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    (*function)->max_shared_bytes = DEFAULT_SHARED_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *found, CUfunction_attribute attribute, CUfunction function) {
    *found = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        function->max_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *found, CUdevice_attribute attribute, CUdevice device) {
    *found = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? stub_shared_bytes
                                                                                : 1;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NOT_SUPPORTED ? "operation not supported" : "invalid argument";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)1;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)1;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache cache) { return CUDA_SUCCESS; }

/* Triton links to these, but has no cause to call them here. */
#define NEVER_CALLED { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) NEVER_CALLED
CUresult cuCtxSetCurrent(CUcontext context) NEVER_CALLED
CUresult cuCtxGetLimit(size_t *found, CUlimit limit) NEVER_CALLED
CUresult cuCtxSetLimit(CUlimit limit, size_t value) NEVER_CALLED
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) NEVER_CALLED
