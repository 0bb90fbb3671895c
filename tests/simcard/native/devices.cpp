// Stands in for libcudart's devices and memory.
#include "runtime.h"

using namespace simcard;

extern "C" {
// Devices
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&]() -> cudaError_t {
    *count = state.cards.size();
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* index) {
  return call([&]() -> cudaError_t {
    *index = device;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int index) {
  return call([&]() -> cudaError_t {
    if (size_t(index) >= state.cards.size()) return cudaErrorInvalidDevice;
    device = state.last_chosen = index;
    need_context();
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return call([&]() -> cudaError_t {
    *can = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call([&]() -> cudaError_t {
    *least = 0, *greatest = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
  return call([&]() -> cudaError_t {
    *p = {.totalGlobalMem = card_bytes(),
          .sharedMemPerBlock = 49152,
          .regsPerBlock = 65536,
          .warpSize = 32,
          .maxThreadsPerBlock = 1024,
          .maxThreadsDim = {1024, 1024, 64},
          .maxGridSize = {INT_MAX, 65535, 65535},
          .major = 9,
          .minor = 0,
          .multiProcessorCount = 132,
          .pciBusID = state.cards[index],
          .l2CacheSize = 50 << 20,
          .maxThreadsPerMultiProcessor = 2048,
          .sharedMemPerMultiprocessor = 233472,
          .regsPerMultiprocessor = 65536,
          .sharedMemPerBlockOptin = 232448,
          .maxBlocksPerMultiProcessor = 32};
    strcpy(p->name, kName);
    memcpy(p->uuid.bytes, "\x51\xca\x4d", 3);
    p->uuid.bytes[3] = state.cards[index];
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return call([&]() -> cudaError_t {
    static const std::map<int, int> known = {{cudaDevAttrMultiProcessorCount, 132},
                                             {cudaDevAttrWarpSize, 32},
                                             {cudaDevAttrComputeCapabilityMajor, 9},
                                             {cudaDevAttrMaxGridDimX, INT_MAX},
                                             {cudaDevAttrMaxThreadsPerBlock, 1024},
                                             {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
                                             {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448}};
    *value = known.contains(name) ? known.at(name) : 0;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call([&]() -> cudaError_t {
    need_context();
    for (auto [id, c] : state.captures)
      if (c->origin->device == device) return spoil(c, cudaErrorStreamCaptureUnsupported);
    state.synced[device] = now();
    return cudaSuccess;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return call([&]() -> cudaError_t {
    if (!(*found = dlsym(RTLD_DEFAULT, name))) *found = (void*)not_supported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
  });
}

// Memory
cudaError_t cudaMalloc(void** address, size_t bytes) {
  return call([&]() -> cudaError_t {
    TRY(allocate(address, bytes, device));
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return call([&]() -> cudaError_t {
    TRY(allocate(address, bytes, -1));
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* address) {
  return call([&]() -> cudaError_t {
    need_context();
    TRY(unsafe_call());
    if (auto entry = state.blocks.extract((char*)address)) {
      auto [bytes, on] = entry.mapped();
      munmap(address, bytes + 1);
      if (on >= 0) own_bytes(state.cards[on]) -= bytes;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* address) {
  return call([&]() -> cudaError_t {
    TRY(cudaFree(address));
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&]() -> cudaError_t {
    need_context();
    *total = card_bytes(), *free = *total - std::min(*total, used_bytes(state.cards[device]));
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  return call([&]() -> cudaError_t {
    *found = {};
    if (auto block = block_of(address))
      *found = {block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                std::max(block->device, 0), (void*)address, (void*)address};
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t s) {
  return call([&]() -> cudaError_t {
    if (capturing(s) && !(block_of(to) && block_of(from)))
      return spoil(s->capture, cudaErrorStreamCaptureUnsupported);
    if (rehearsing && kind != cudaMemcpyDeviceToDevice && !capturing(s)) memmove(to, from, bytes);
    TRY(submit(s, to, bytes, [=] { memmove(to, from, bytes); }));
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, s));
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return call([&]() -> cudaError_t {
    TRY(unsafe_call());
    TRY(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(submit(s, to, bytes, [=] { memset(to, value, bytes); }));
    return cudaSuccess;
  });
}
}  // extern "C"
