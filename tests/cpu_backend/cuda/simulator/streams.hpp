// Contexts, streams and events, with the rules of the default streams and of capture.
#pragma once

#include <cuda.h>

#include <memory>
#include <set>
#include <vector>

#include "tests/cpu_backend/cuda/simulator/graph.hpp"
#include "tests/cpu_backend/cuda/simulator/sequence.hpp"

namespace hostmoe::simulator {

struct Capture {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  std::vector<CUstream> streams;  // The first began it. There are none once it has ended.
  bool is_strict = true;          // A capture that was begun in the relaxed mode forbids no thread any call.
};

// A place in a capture: what is captured next depends on these nodes.
struct Frontier {
  std::shared_ptr<Capture> capture;
  std::set<std::size_t> nodes;
};

}  // namespace hostmoe::simulator

struct CUctx_st {
  int device = 0;
  std::set<CUstream> streams{};
  CUstream legacy = nullptr;
  unsigned resets = 0;
};

struct CUstream_st {
  CUstream_st(CUcontext owner, bool blocks);
  CUstream_st(const CUstream_st&) = delete;
  CUstream_st& operator=(const CUstream_st&) = delete;
  ~CUstream_st();

  CUcontext context;
  bool blocking;  // It takes turns with the legacy default stream.
  unsigned long long id;
  hostmoe::simulator::Frontier captured;
  int branch = 0;
  hostmoe::simulator::Sequence sequence;
};

struct CUevent_st {
  CUcontext context;
  hostmoe::simulator::Sequence::Mark mark{};
  hostmoe::simulator::Frontier captured{};
};

namespace hostmoe::simulator {

// Turns the three special handles into the context's streams. Returns null for those if there is no context.
CUstream resolve_stream(CUstream handle, CUcontext context);

// Whether this is the legacy stream, and using it would make it depend on a capture.
bool conflicts_with_capture(CUstream stream);

[[nodiscard]] bool any_strict_capture();
CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode);
CUresult end_capture(CUstream stream, CUgraph* graph);

CUresult submit(CUstream stream, Operation operation);
CUresult record_event(CUevent event, CUstream stream);
CUresult await_event(CUstream stream, CUevent event);

// Waits for all that the context's streams have been given so far.
void drain(CUcontext context);
[[nodiscard]] int threads_draining();

}  // namespace hostmoe::simulator
