#include "tests/cpu_backend/cuda/simulator/streams.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "tests/cpu_backend/cuda/simulator/require.hpp"

namespace hostmoe::simulator {
namespace {

// It guards the contexts' lists, and all that belongs to captures. Nobody waits for a stream while holding it.
std::recursive_mutex streams_mutex;
std::atomic<unsigned long long> next_id{1};
std::atomic<int> strict_captures{0};
std::atomic<int> draining{0};

void join_capture(CUstream stream, const std::shared_ptr<Capture>& capture) {
  stream->captured = {capture, {}};
  stream->branch = capture->graph->recording->branches++;
  capture->streams.push_back(stream);
}

// The legacy stream and the blocking streams each wait for what the other side was given earlier.
void take_turn(CUstream stream) {
  CUstream legacy = stream->context->legacy;
  if (stream == legacy) {
    for (CUstream other : stream->context->streams) {
      if (other->blocking) stream->sequence.follow(other->sequence.end());
    }
  } else if (stream->blocking && legacy != nullptr) {
    stream->sequence.follow(legacy->sequence.end());
  }
}

}  // namespace

CUstream resolve_stream(CUstream handle, CUcontext context) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) return handle;
  if (context == nullptr) return nullptr;
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::map<CUcontext, CUstream_st> own;
    return &own.try_emplace(context, context, true).first->second;
  }
  const std::lock_guard lock(streams_mutex);
  if (context->legacy == nullptr) context->legacy = new CUstream_st(context, false);
  return context->legacy;
}

bool conflicts_with_capture(CUstream stream) {
  const std::lock_guard lock(streams_mutex);
  return stream == stream->context->legacy && std::ranges::any_of(stream->context->streams, [](CUstream other) {
           return other->blocking && other->captured.capture;
         });
}

bool any_strict_capture() { return strict_captures > 0; }

CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode) {
  const std::lock_guard lock(streams_mutex);
  if (stream == stream->context->legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->captured.capture) return CUDA_ERROR_ILLEGAL_STATE;
  const bool is_strict = mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  if (is_strict) ++strict_captures;
  join_capture(stream, std::make_shared<Capture>(Capture{next_id++, new CUgraph_st, {}, is_strict}));
  return CUDA_SUCCESS;
}

CUresult end_capture(CUstream stream, CUgraph* graph) {
  const std::lock_guard lock(streams_mutex);
  const std::shared_ptr<Capture> capture = stream->captured.capture;
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream != capture->streams.front()) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  std::unique_ptr<CUgraph_st> ended(capture->graph);
  const bool joined = ended->recording->ends_in(stream->captured.nodes);
  for (CUstream member : capture->streams) member->captured = {};
  capture->streams.clear();
  if (capture->is_strict) --strict_captures;
  *graph = joined ? ended.release() : nullptr;
  return joined ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

CUresult submit(CUstream stream, Operation operation) {
  const std::lock_guard lock(streams_mutex);
  if (conflicts_with_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (Frontier& frontier = stream->captured; frontier.capture) {
    auto& nodes = frontier.capture->graph->recording->nodes;
    nodes.push_back({std::move(operation), stream->branch, frontier.nodes});
    frontier.nodes = {nodes.size() - 1};
  } else {
    take_turn(stream);
    stream->sequence.push(std::move(operation));
  }
  return CUDA_SUCCESS;
}

CUresult record_event(CUevent event, CUstream stream) {
  const std::lock_guard lock(streams_mutex);
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  if (conflicts_with_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  event->captured = stream->captured;
  event->mark = {};
  if (stream->captured.capture) return CUDA_SUCCESS;
  take_turn(stream);
  event->mark = stream->sequence.end();
  return CUDA_SUCCESS;
}

CUresult await_event(CUstream stream, CUevent event) {
  const std::lock_guard lock(streams_mutex);
  const std::shared_ptr<Capture>& capture = event->captured.capture;
  if (conflicts_with_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!capture) {
    if (stream->captured.capture && !event->mark.empty()) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    stream->sequence.follow(event->mark);
    return CUDA_SUCCESS;
  }
  require(!capture->streams.empty(), "waited for an event of a capture that has ended");
  if (stream == stream->context->legacy) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!stream->captured.capture) join_capture(stream, capture);
  if (stream->captured.capture != capture) return CUDA_ERROR_STREAM_CAPTURE_MERGE;
  stream->captured.nodes.insert(event->captured.nodes.begin(), event->captured.nodes.end());
  return CUDA_SUCCESS;
}

void drain(CUcontext context) {
  std::vector<Sequence::Mark> marks;
  {
    const std::lock_guard lock(streams_mutex);
    for (CUstream stream : context->streams) marks.push_back(stream->sequence.end());
  }
  ++draining;
  for (const Sequence::Mark& mark : marks) {
    require(mark.passed_within(std::chrono::minutes(2)),
            "allocating, freeing and loading wait for the device, but a stream has been held for two minutes");
  }
  --draining;
}

int threads_draining() { return draining; }

}  // namespace hostmoe::simulator

CUstream_st::CUstream_st(CUcontext owner, bool blocks)
    : context(owner), blocking(blocks), id(hostmoe::simulator::next_id++) {
  const std::lock_guard lock(hostmoe::simulator::streams_mutex);
  context->streams.insert(this);
}

CUstream_st::~CUstream_st() {
  sequence.end().wait();
  const std::lock_guard lock(hostmoe::simulator::streams_mutex);
  hostmoe::simulator::require(!captured.capture, "destroyed a stream under capture");
  context->streams.erase(this);
}
