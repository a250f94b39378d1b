#pragma once
// Decides who gets a VM, when, and how many are kept ready.
//
// Callers are served in order: by a parked spare (a hit), else by a spare that is on its way, else
// by a new VM. Spares hold room that callers may take back. Each miss raises a template's target
// for spares, and quiet lowers it again.

#include <kj/timer.h>

#include <list>
#include <map>

#include "pool/machine.h"

namespace fcvm {

struct SpareRange {
  uint32_t min = 2;
  uint32_t max = 8;
};

struct Capacity {
  uint32_t machines = 0;
  uint64_t bytes = 0;
  uint32_t parallelStarts = 0;  // More at once would finish no sooner, and the first later.
  uint32_t parallelRefills = 0;
};

class Scheduler : private kj::TaskSet::ErrorHandler {
  struct Seat;

 public:
  // One caller's VM. Dropping it destroys the VM.
  class Hold {
   public:
    Hold(Scheduler& scheduler, kj::Own<Seat> seat, bool hit);
    Hold(const Hold&) = delete;
    ~Hold() noexcept(false);

    Machine& machine();
    bool wasHit() const { return hit; }
    // Resolves when the VM is gone and its room is free. machine() is then invalid.
    kj::Promise<void> release(const kj::Exception& cause);

   private:
    friend class Scheduler;

    Scheduler& scheduler;
    kj::Own<Seat> seat;
    bool hit;
  };

  struct Totals {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint32_t queued = 0;
    uint32_t parked = 0;
    uint64_t reservedBytes = 0;
  };

  Scheduler(kj::Timer& timer, Capacity capacity);
  ~Scheduler() noexcept(false);

  void setCapacity(Capacity value);
  // Serves the template `name` from `origin` from now on, and replaces its spares.
  void offer(const std::string& name, kj::Own<Origin> origin, SpareRange range);
  // Resolves when the range's minimum is parked.
  kj::Promise<void> keepSpares(const std::string& name, SpareRange range);

  // Fails with `pool_full` if there is still no room after `patience`.
  kj::Promise<kj::Own<Hold>> acquire(const std::string& name, kj::Duration patience);

  // Destroys the spares and refuses callers. Resolves when the last VM is gone.
  kj::Promise<void> close();

  uint32_t parkedSpares(const std::string& name) const;
  Totals totals() const;

  static constexpr kj::Duration REFILL_DELAY = 50 * kj::MILLISECONDS;
  static constexpr kj::Duration SHRINK_INTERVAL = 30 * kj::SECONDS;

 private:
  struct Line {
    kj::Own<Origin> origin;
    SpareRange range;
    uint32_t target = 0;
    std::list<kj::Own<Seat>> spares;  // Oldest first.
    std::list<kj::Own<kj::PromiseFulfiller<void>>> awaitingSpares;
    kj::Promise<void> shrinking = nullptr;
    kj::Duration backOff = 0 * kj::SECONDS;
    kj::TimePoint lastUsed = kj::origin<kj::TimePoint>();
    kj::TimePoint refillFrom = kj::origin<kj::TimePoint>();

    uint32_t parked() const;
  };
  class Waiter;
  using Grant = kj::PromiseFulfiller<kj::Own<Hold>>;

  void serveWaiters();
  kj::Own<Hold> takeSpare(Line& line);
  kj::Own<Seat> makeSeat(Line& line, Origin::Purpose purpose);
  static uint64_t bytesToLoad(const Line& line);
  void load(Line& line);
  // Unloads snapshots that have no VMs, the longest unused first, until there is room.
  bool makeRoomFor(const Line& wanted);
  void requireFit(const std::string& name) const;
  bool hasRoomFor(const Line& line) const;
  uint64_t reservedBytes() const;
  bool isFreeingRoom() const;
  ptrdiff_t reclaimableSeats() const;
  kj::Exception fullError(const std::string& what) const;
  void evictSpare();
  void startPending();

  void noteMiss(Line& line);
  kj::Promise<void> shrinkWhenQuiet(Line& line);
  void scheduleRefill();
  void refill();
  void addSpare(Line& line);
  void loseSpare(Line& line, Seat& seat, const kj::Exception& cause);
  void trimSpares(Line& line, size_t most);
  void answerWarmers(Line& line, bool isRefilling);

  kj::Promise<void> retire(kj::Own<Seat> seat, const kj::Exception& cause);
  void taskFailed(kj::Exception&& exception) override;

  kj::Timer& timer;
  Capacity capacity;
  bool closed = false;
  bool refillScheduled = false;
  Totals counted;
  std::list<Seat*> seats;  // All of them, in order of admission, until their VMs are gone.
  std::list<Waiter*> waiters;
  std::map<std::string, Line> lines;
  kj::Own<kj::PromiseFulfiller<void>> emptied;
  kj::TaskSet tasks{*this};
};

}  // namespace fcvm
