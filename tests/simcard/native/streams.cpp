// Stands in for libcudart's streams, events and graphs.
#include "runtime.h"

using namespace simcard;

int& simcard::rehearsals() { return rehearsing; }

bool simcard::capturing(cudaStream_t s) { return resolve(s)->capture; }

void simcard::worked_since(double began) { add_busy(state.cards[device], now() - began); }

void simcard::will_write(cudaStream_t s, void* address, size_t bytes) {
  std::lock_guard lock(state.mutex);
  if (Capture* c = resolve(s)->capture; c && bytes)
    c->undo.emplace_back(address, std::string((char*)address, bytes));
}

cudaError_t simcard::record(cudaStream_t s, std::function<void()> work) {
  return call([&] {
    if (Capture* c = resolve(s)->capture) c->graph->work.push_back(work), s->after[s]++;
    return usable(s);
  });
}

extern "C" {
// Streams and events
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned flags, int priority) {
  return call([&]() -> cudaError_t {
    need_context();
    *s = new CUstream_st{device, priority, !(flags & cudaStreamNonBlocking)};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return call([&]() -> cudaError_t {
    TRY(cudaStreamCreateWithPriority(s, flags, 0));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t s, int* priority) {
  return call([&]() -> cudaError_t {
    *priority = resolve(s)->priority;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
  return call([&]() -> cudaError_t { return cudaSuccess; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  return call([&]() -> cudaError_t {
    if (capturing(s)) return spoil(s->capture, cudaErrorStreamCaptureUnsupported);
    TRY(unsafe_call());
    TRY(usable(s));
    resolve(s)->synced = now();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(cudaStreamSynchronize(s));
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) {
  return call([&]() -> cudaError_t {
    need_context();
    *e = new CUevent_st{flags};
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* e) {
  return call([&]() -> cudaError_t {
    TRY(cudaEventCreateWithFlags(e, 0));
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t e) {
  return call([&]() -> cudaError_t {
    delete e;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  return call([&]() -> cudaError_t {
    TRY(usable(s));
    s = resolve(s);
    *e = {e->flags, now(), s, s->capture ? s->capture->id : 0, s->after};
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) {
  return call([&]() -> cudaError_t {
    TRY(cudaEventRecord(e, s));
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t e) {
  return call([&]() -> cudaError_t {
    TRY(readable(e));
    if (!complete(e)) return cudaErrorNotReady;
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  return call([&]() -> cudaError_t {
    TRY(readable(e));
    if (e->stream) e->stream->synced = std::max(e->stream->synced, e->time);
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t a, cudaEvent_t b) {
  return call([&]() -> cudaError_t {
    if (!a->stream || !b->stream || (a->flags | b->flags) & cudaEventDisableTiming ||
        a->stream->device != b->stream->device)
      return cudaErrorInvalidResourceHandle;
    TRY(cudaEventQuery(a));
    TRY(cudaEventQuery(b));
    *ms = 1000 * (b->time - a->time);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned flags) {
  return call([&]() -> cudaError_t {
    TRY(usable(s));
    Capture* c = state.captures.contains(e->capture) ? state.captures[e->capture] : nullptr;
    if (!c)
      return capturing(s) && e->stream && !flags
                 ? spoil(s->capture, cudaErrorStreamCaptureIsolation)
                 : cudaSuccess;
    if (is_legacy(s)) return spoil(c, cudaErrorStreamCaptureImplicit);
    if (s->capture && s->capture != c) return spoil(c, cudaErrorStreamCaptureMerge);
    s->capture = c;
    c->origin->after[s];
    for (auto [other, count] : e->after) s->after[other] = std::max(s->after[other], count);
    return cudaSuccess;
  });
}

// Graphs. Work runs while it is captured, so that shapes are known, and is undone at the end.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call([&]() -> cudaError_t {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode mode) {
  return call([&]() -> cudaError_t {
    if (is_legacy(s)) return cudaErrorStreamCaptureUnsupported;
    if (s->capture) return cudaErrorIllegalState;
    s->capture = new Capture{++state.capture_ids, mode, pthread_self(), s};
    state.captures[s->capture->id] = s->capture;
    s->after[s];
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  return call([&]() -> cudaError_t {
    *graph = nullptr;
    if (!capturing(s)) return cudaErrorIllegalState;
    if (s->capture->origin != s) return cudaErrorStreamCaptureUnmatched;
    std::unique_ptr<Capture> c(s->capture);
    state.captures.erase(c->id);
    for (; !c->undo.empty(); c->undo.pop_back())
      if (auto& [address, bytes] = c->undo.back(); block_of(address))
        bytes.copy((char*)address, bytes.size());
    bool joined = true;
    for (auto [other, count] : Progress(s->after))
      joined &= other->after[other] == count, other->capture = nullptr, other->after.clear();
    if (c->broken || !joined)
      return c->broken ? cudaErrorStreamCaptureInvalidated : cudaErrorStreamCaptureUnjoined;
    *graph = c->graph;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  return call([&]() -> cudaError_t {
    Capture* c = resolve(s)->capture;
    *status = !c          ? cudaStreamCaptureStatusNone
              : c->broken ? cudaStreamCaptureStatusInvalidated
                          : cudaStreamCaptureStatusActive;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  return call([&]() -> cudaError_t {
    if (status) cudaStreamIsCapturing(s, status);
    if (id && capturing(s)) *id = s->capture->id;
    if (graph && capturing(s)) *graph = s->capture->graph;
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return call([&]() -> cudaError_t {
    *count = graph->work.size();
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  return call([&]() -> cudaError_t {
    *made = (cudaGraphExec_t) new CUgraph_st(*graph);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&]() -> cudaError_t {
    delete graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return call([&]() -> cudaError_t {
    delete (cudaGraph_t)graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  TRY(call([&] {
    return capturing(s) ? spoil(s->capture, cudaErrorStreamCaptureUnsupported) : usable(s);
  }));
  for (auto& work : cudaGraph_t(graph)->work) work();
  return cudaSuccess;
}
}  // extern "C"
