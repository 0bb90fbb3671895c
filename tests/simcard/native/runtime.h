// The state of the simulated CUDA runtime in one process, and the rules that its calls share.
#pragma once
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "simcard.h"

using Progress = std::map<cudaStream_t, uint64_t>;  // how much of each stream's work comes before

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

struct Capture {
  uint64_t id;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  cudaStream_t origin;
  cudaGraph_t graph = new CUgraph_st;
  bool broken = false;
  std::vector<std::pair<void*, std::string>> undo;
};

struct CUstream_st {
  int device, priority;
  bool blocking;
  Capture* capture;
  Progress after;
  double synced;
};

struct CUevent_st {
  unsigned flags;
  double time;
  cudaStream_t stream;
  uint64_t capture;
  Progress after;
};

namespace simcard {
constexpr size_t kContextBytes = 256 << 20;
constexpr double kLatencySeconds = 0.02;  // an event that nobody waits for completes this late

struct Block {
  size_t bytes;
  int device;  // -1 for pinned host memory
};

struct State {
  std::recursive_mutex mutex;
  bool started = false, forked = false, has_context[kMostCards] = {};
  unsigned context_flags[kMostCards] = {};
  std::vector<int> cards;  // those that are visible
  std::map<const char*, Block> blocks;
  std::map<uint64_t, Capture*> captures;
  uint64_t capture_ids = 0;
  int last_chosen = 0;  // by any thread's cudaSetDevice
  CUstream_st legacy[kMostCards] = {};
  double synced[kMostCards] = {};
};

inline State& state = *new State;  // never destroyed: PyTorch frees memory until the process ends

// A thread starts on card 0. But gloo stands in for NCCL, which has no threads that would open a
// context there, so gloo's start on the card that the process chose.
inline int first_device() {
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return strstr(name, "gloo") ? state.last_chosen : 0;
}

inline thread_local int device = first_device(), rehearsing = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

inline cudaError_t start() {
  if (state.forked) return cudaErrorInitializationError;
  if (!state.started && !load_uvm()) return cudaErrorUnknown;
  if (!std::exchange(state.started, true)) {
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                   [] {
                     new (&state.mutex) std::recursive_mutex;
                     state.forked = true;
                   });
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    std::stringstream names(visible ? visible : "0,1,2,3,4,5,6,7");
    for (std::string name; getline(names, name, ',');) {
      int card = card_count();
      while (card-- && name != std::to_string(card) &&
             !(name.size() > 4 && uuid(card).starts_with(name))) {
      }
      if (card < 0) break;
      state.cards.push_back(card);
    }
  }
  return state.cards.empty() ? cudaErrorNoDevice : cudaSuccess;
}

inline void need_context() {
  if (!std::exchange(state.has_context[device], true))
    own_bytes(state.cards[device]) += kContextBytes;
}

inline bool is_legacy(cudaStream_t s) { return uintptr_t(s) <= 2; }

inline cudaStream_t resolve(cudaStream_t s) {
  return is_legacy(s) ? state.legacy[device].device = device, &state.legacy[device] : s;
}

inline cudaError_t spoil(Capture* capture, cudaError_t error) {
  return capture->broken = true, error;
}

inline const Block* block_of(const void* address) {
  auto next = state.blocks.upper_bound((const char*)address);
  if (next-- == state.blocks.begin()) return nullptr;
  return address < next->first + next->second.bytes ? &next->second : nullptr;
}

// The rule of cudaThreadExchangeStreamCaptureMode, for calls that are unsafe during a capture.
inline cudaError_t unsafe_call() {
  for (auto [id, c] : state.captures) {
    bool own = c->thread == pthread_self() && c->mode != cudaStreamCaptureModeRelaxed;
    bool global =
        c->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (thread_mode != cudaStreamCaptureModeRelaxed && (own || global))
      return spoil(c, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

inline cudaError_t usable(cudaStream_t s) {
  for (auto [id, c] : state.captures)
    if (is_legacy(s) && c->origin->blocking) return spoil(c, cudaErrorStreamCaptureImplicit);
  Capture* capture = resolve(s)->capture;
  return capture && capture->broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

inline cudaError_t readable(cudaEvent_t e) {
  if (state.captures.contains(e->capture))
    return spoil(state.captures[e->capture], cudaErrorCapturedEvent);
  return e->capture ? cudaErrorInvalidValue : unsafe_call();
}

inline bool complete(cudaEvent_t e) {
  return !e->stream || e->time <= std::max({e->stream->synced, state.synced[e->stream->device],
                                            now() - kLatencySeconds});
}

inline cudaError_t allocate(void** address, size_t bytes, int on) {
  need_context();
  if (auto error = unsafe_call()) return error;
  if (on >= 0 && used_bytes(state.cards[on]) + bytes > card_bytes())
    return cudaErrorMemoryAllocation;
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  if (on >= 0) own_bytes(state.cards[on]) += bytes, madvise(*address, bytes + 1, MADV_DONTFORK);
  return state.blocks[(char*)*address] = {bytes, on}, cudaSuccess;
}

inline cudaError_t submit(cudaStream_t s, void* to, size_t bytes, std::function<void()> work) {
  if (rehearsing) return usable(s);
  if (auto error = record(s, work)) return error;
  return will_write(s, to, bytes), work(), cudaSuccess;
}

inline cudaError_t launch(dim3 grid, dim3 block, cudaStream_t s) {
  if (!rehearsing)
    return fputs("simcard: a kernel was launched that is not simulated\n", stderr),
           cudaErrorNotSupported;
  return grid.x && grid.y && grid.z && block.x ? usable(s) : cudaErrorInvalidConfiguration;
}

// Runs the body of an API function under the lock, and keeps its error for cudaGetLastError.
template <class Body>
cudaError_t call(Body body) {
  std::lock_guard lock(state.mutex);
  cudaError_t error = start();
  if (!error) error = body();
  return error && error != cudaErrorNotReady ? last_error = error : error;
}

inline int not_supported() { return cudaErrorNotSupported; }
}  // namespace simcard

#define TRY(result) \
  if (cudaError_t error = result) return error
