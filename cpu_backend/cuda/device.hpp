// What hostmoe keeps for one CUDA context: the copy kernel, the hand-off, and the areas with who is using each.
//
// Stream order keeps a stream's rounds apart, so its layers reuse the same areas. A graph can be launched on any stream
// at any time, so it keeps its areas until it is destroyed, and shares them only with other graphs that are promised
// not to run at once. No area is ever freed or moved before shutdown. One thread at a time may call, with the context
// current.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "cpu_backend/cuda/handoff.hpp"
#include "cpu_backend/cuda/watch_list.hpp"

namespace hostmoe::cuda {

using Owner = std::shared_ptr<const void>;  // See StreamCallOptions::owner.

// What the threads that enqueue know of a staging area. It serves either graphs or one stream's eager calls.
struct Booking {
  Booking(Link& link, std::byte* memory, DeviceAddress address, std::size_t half) : area(link, memory, address, half) {}

  StagingArea area;
  int graphs = 0;
  bool outlives_backend = false;  // Shutdown sets it if a graph can still be replayed.

  // The rest is for eager calls.
  Destination destination;
  std::set<Request> requests;  // A repeated call finds its request here, and allocates nothing.
  Owner owner;                 // It is that of the call which has not been joined.
  Handle last_join = nullptr;  // This is a CUDA event.
  bool joined = true;          // Whether that event follows all that was enqueued.
};

// What one capture has put into its graph.
struct GraphUse {
  struct Claim {
    Destination destination;
    Booking* booking;
    int rounds = 0;
  };

  Link* link = nullptr;
  WatchList* watch_list = nullptr;  // This is null if the hand-off needs no watcher.
  bool shares_staging = false;
  std::atomic<int>* released_graphs = nullptr;
  bool tied = false;  // Whether `released` means that the graph is gone.
  std::atomic<bool> released{false};

  std::list<Request> rounds;  // Each replay runs these.
  std::vector<Claim> claims;
  std::vector<Owner> owners;
  Handle announcement = nullptr;       // This CUDA event follows the host node that announces the rounds.
  std::vector<Destination> announced;  // These streams are behind that node.
};

// A call that has an area to itself: until its join, or until the next call has taken the sum that it deferred.
struct OpenCall {
  Destination destination;
  Booking* booking = nullptr;
  GraphUse* graph = nullptr;
  Request request{};  // This is the chunk that was enqueued last.
  DeviceAddress output = 0;
  bool joined = false;
};

class Device {
 public:
  Device(Driver& driver, Link& link, WatchList& watch_list, Handoff wanted, bool graphs_share_staging);

  [[nodiscard]] const Signalling& signalling() const { return signalling_; }
  [[nodiscard]] Driver::Kernel copy_kernel() const { return kernel_; }
  [[nodiscard]] std::vector<OpenCall>& open_calls() { return open_calls_; }

  // Gives the destination a free area whose halves have at least that size. The caller adds the result to the open
  // calls once its inputs are staged.
  OpenCall book(const Destination& destination, std::size_t half);

  // Keeps the owner for as long as the call's stream or graph can use its arrays.
  static void keep(const OpenCall& call, Owner owner);

  // Has the call's stream tell the workers that its request's inputs are staged.
  void signal(const OpenCall& call);

  // Follows the last operation of a call.
  void mark_joined(const OpenCall& call);

  // Takes back what streams have passed, and what destroyed graphs had. The caller drops the owners, with no lock held.
  void collect(std::vector<Owner>& expired);

  // Lets every stream pass, now and later, once the workers have stopped. It makes no CUDA call, and may run beside a
  // join, but beside nothing else.
  void release_streams() noexcept;

  // Gives back the CUDA resources that no stream or graph can still use, and returns whether that was all of them.
  bool try_to_free(std::vector<Owner>& expired);

 private:
  struct JoinedOwner {
    Owner owner;
    Destination destination;
    Handle join;  // This is a CUDA event.
  };

  GraphUse& graph_use(const Destination& destination);
  void put_behind_announcement(GraphUse& use, const Destination& destination);
  Booking& book_for_stream(const Destination& destination, std::size_t half);
  Booking& book_for_graph(GraphUse& use, const Destination& destination, std::size_t half);
  Booking& unused_or_new(std::size_t half, std::size_t largest);
  Booking& add_booking(std::size_t half);
  [[nodiscard]] bool is_open(const Booking& booking, const Destination& destination) const;
  [[nodiscard]] bool device_is_done_with(const Booking& booking) const;
  Handle take_event();
  void collect_graphs(std::vector<Owner>& expired);

  Driver& driver_;
  Link& link_;
  WatchList& watch_list_;
  bool graphs_share_staging_;
  Driver::Kernel kernel_;
  const Signalling& signalling_;
  std::list<Booking> bookings_;
  std::vector<OpenCall> open_calls_;
  std::map<std::uint64_t, GraphUse> graphs_;  // The key is the capture's id.
  std::atomic<int> released_graphs_{0};       // It spares each call a search of all graphs.
  std::list<JoinedOwner> joined_owners_;
  std::vector<Handle> spare_events_;
};

}  // namespace hostmoe::cuda
