// Stands in for kernel launches, and for the little of libcuda and cuBLAS that PyTorch needs.
#include "runtime.h"

using namespace simcard;

namespace {
constexpr int kCublasNotSupported = 15;

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} configuration;
}  // namespace

extern "C" {
// Kernels do nothing in a rehearsal, and fail outside one.
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(launch(grid, block, s));
    return cudaSuccess;
  });
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(launch(grid, block, s));
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void*, void**) {
  return call([&]() -> cudaError_t {
    TRY(launch(c->gridDim, c->blockDim, c->stream));
    return cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
  return call([&]() -> cudaError_t {
    *a = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
  });
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return call([&]() -> cudaError_t { return cudaSuccess; });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return call([&]() -> cudaError_t {
    *blocks = 2;
    return cudaSuccess;
  });
}

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* s) {
  configuration = {grid, block, shared, s};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** s) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
  *s = configuration.stream;
  return 0;
}

// The driver
int cuInit() {
  return call([] { return cudaSuccess; });
  return 0;
}

int cuDeviceGetCount(int* count) {
  return state.started ? cudaGetDeviceCount(count) : cudaErrorInitializationError;
}

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  *flags = state.context_flags[index], *active = state.has_context[index];
  return 0;
}

int cuDevicePrimaryCtxSetFlags_v2(int index, unsigned flags) {
  state.context_flags[index] = flags;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = state.has_context[device] ? &state : nullptr;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context) {
  *context = &state;
  return cudaFree(nullptr);
}

int cuGetErrorString(cudaError_t error, const char** text) {
  *text = cudaGetErrorString(error);
  return 0;
}

int cuModuleGetFunction(void** function) {
  *function = &state;
  return 0;
}

int cuLaunchKernel() {
  return call([] { return launch(1, 1, nullptr); });
}

int cuCtxSetCurrent() { return 0; }

int cuModuleLoadData() { return 0; }

int cuDeviceGetAttribute(int* value) {
  *value = 0;
  return 0;
}

// cuBLAS. A new handle allocates, which a capture forbids.
int cublasCreate_v2(void** handle) {
  *handle = new char;
  return call(unsafe_call) ? 1 : 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

int cublasGetMathMode(void*, int* mode) {
  *mode = 0;
  return 0;
}

int cublasGetPointerMode_v2(void*, int* mode) {
  *mode = 0;
  return 0;
}

// clang-format off
#define SETTING(name) int cublas##name() { return 0; }
#define PRODUCT(name) int cublas##name() { return rehearsing ? 0 : kCublasNotSupported; }
SETTING(Destroy_v2) SETTING(LtDestroy) SETTING(SetStream_v2) SETTING(SetWorkspace_v2)
SETTING(SetMathMode) SETTING(SetPointerMode_v2)
PRODUCT(LtMatmul) PRODUCT(GemmEx) PRODUCT(GemmStridedBatchedEx) PRODUCT(SgemmEx) PRODUCT(DotEx)
PRODUCT(Sgemm_v2) PRODUCT(SgemmStridedBatched) PRODUCT(Sgemv_v2) PRODUCT(Sdot_v2)
PRODUCT(Dgemm_v2) PRODUCT(DgemmStridedBatched) PRODUCT(Dgemv_v2) PRODUCT(Ddot_v2)
// clang-format on
}  // extern "C"
