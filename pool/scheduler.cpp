#include "pool/scheduler.h"

#include <kj/debug.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/error.h"
#include "common/units.h"

namespace fcvm {
namespace {

constexpr kj::Duration LONGEST_BACK_OFF = 60 * kj::SECONDS;

kj::Exception stopping() { return error(code::DAEMON_UNAVAILABLE, "the daemon is stopping"); }
kj::Exception unwanted() { return error(code::FORK_RELEASED, "the fork was released"); }

}  // namespace

// Room for one VM, from its admission until it is gone.
struct Scheduler::Seat {
  enum State { LOADING, ADMITTED, STARTING, READY, PARKED, RETIRING };

  Seat(std::list<Seat*>& all, const Line& line, Origin::Purpose purpose)
      : all(all),
        place(all.insert(all.end(), this)),
        line(line),
        bytes(line.origin->bytesPerFork()),
        purpose(purpose) {}
  Seat(const Seat&) = delete;
  ~Seat() noexcept(false) { all.erase(place); }

  std::list<Seat*>& all;
  std::list<Seat*>::iterator place;
  const Line& line;
  uint64_t bytes;
  Origin::Purpose purpose;
  State state = LOADING;
  kj::Own<Machine> machine;
  kj::Own<kj::PromiseFulfiller<void>> turn;
  kj::ForkedPromise<void> ready = nullptr;
  kj::Promise<void> parking = nullptr;
};

class Scheduler::Waiter {
 public:
  Waiter(Grant& grant, Scheduler& scheduler, Line& line, kj::Duration patience)
      : scheduler(scheduler),
        grant(grant),
        line(line),
        queue(scheduler.waiters),
        place(queue.insert(queue.end(), this)) {
    scheduler.serveWaiters();
    if (!grant.isWaiting()) return;
    deadline = giveUpAfter(patience).eagerlyEvaluate(nullptr);
  }
  Waiter(const Waiter&) = delete;
  ~Waiter() noexcept(false) {
    if (place != queue.end()) scheduler.scheduleRefill();  // Those behind it may now fit.
    leaveQueue();
  }

  void serve(kj::Own<Hold> hold) {
    leaveQueue();
    grant.fulfill(kj::mv(hold));
  }
  void refuse(kj::Exception cause) {
    leaveQueue();
    grant.reject(kj::mv(cause));
  }
  Line& wanted() const { return line; }

 private:
  void leaveQueue() {
    if (place != queue.end()) queue.erase(std::exchange(place, queue.end()));
  }

  kj::Promise<void> giveUpAfter(kj::Duration delay) {
    return scheduler.timer.afterDelay(delay).then([this]() -> kj::Promise<void> {
      if (!grant.isWaiting()) return kj::READY_NOW;
      // Room that a spare or a released fork is vacating does not count as taken.
      if (scheduler.isFreeingRoom() &&
          std::distance(queue.begin(), place) < scheduler.reclaimableSeats()) {
        return giveUpAfter(REFILL_DELAY);
      }
      refuse(scheduler.fullError("no room came free in time"));
      scheduler.scheduleRefill();
      return kj::READY_NOW;
    });
  }

  Scheduler& scheduler;
  Grant& grant;
  Line& line;
  std::list<Waiter*>& queue;
  std::list<Waiter*>::iterator place;
  kj::Promise<void> deadline = nullptr;
};

Scheduler::Hold::Hold(Scheduler& scheduler, kj::Own<Seat> seat, bool hit)
    : scheduler(scheduler), seat(kj::mv(seat)), hit(hit) {}

Scheduler::Hold::~Hold() noexcept(false) {
  if (seat.get() != nullptr) scheduler.tasks.add(release(unwanted()));
}

Machine& Scheduler::Hold::machine() { return *seat->machine; }

kj::Promise<void> Scheduler::Hold::release(const kj::Exception& cause) {
  return scheduler.retire(kj::mv(seat), cause);
}

uint32_t Scheduler::Line::parked() const {
  return std::ranges::count_if(spares,
                               [](const auto& seat) { return seat->state == Seat::PARKED; });
}

Scheduler::Scheduler(kj::Timer& timer, Capacity capacity) : timer(timer), capacity(capacity) {}

Scheduler::~Scheduler() noexcept(false) = default;

void Scheduler::setCapacity(Capacity value) {
  capacity = value;
  serveWaiters();
}

void Scheduler::offer(const std::string& name, kj::Own<Origin> origin, SpareRange range) {
  Line& line = lines[name];
  trimSpares(line, 0);
  line.origin = kj::mv(origin);
  line.range = range;
  line.target = range.min;
  line.backOff = 0 * kj::SECONDS;
  line.refillFrom = timer.now();
  scheduleRefill();
}

kj::Promise<void> Scheduler::keepSpares(const std::string& name, SpareRange range) {
  if (closed) return stopping();
  requireFit(name);
  Line& line = lines.at(name);
  if (!line.origin->isResident() && !makeRoomFor(line))
    return fullError("the template does not fit");
  load(line);
  line.lastUsed = timer.now();
  line.range = range;
  line.target = range.min;
  line.refillFrom = timer.now();
  trimSpares(line, line.target);
  auto parked = kj::newPromiseAndFulfiller<void>();
  line.awaitingSpares.push_back(kj::mv(parked.fulfiller));
  refill();
  return kj::mv(parked.promise);
}

kj::Promise<kj::Own<Scheduler::Hold>> Scheduler::acquire(const std::string& name,
                                                         kj::Duration patience) {
  if (closed) return stopping();
  requireFit(name);
  return kj::newAdaptedPromise<kj::Own<Hold>, Waiter>(*this, lines.at(name), patience)
      .then([this](kj::Own<Hold> hold) {
        Seat& seat = *hold->seat;
        auto ready = hold->hit ? kj::Promise<void>(kj::READY_NOW) : seat.ready.addBranch();
        return ready.then([this, &seat, hold = kj::mv(hold)]() mutable {
          if (closed) kj::throwFatalException(stopping());
          seat.machine->activate();
          return kj::mv(hold);
        });
      });
}

void Scheduler::serveWaiters() {
  bool blocked = false;
  for (auto next = waiters.begin(); next != waiters.end();) {
    Waiter& waiter = **next++;
    kj::Own<Hold> hold = takeSpare(waiter.wanted());
    if (hold.get() == nullptr && !blocked && makeRoomFor(waiter.wanted())) {
      hold = kj::heap<Hold>(*this, makeSeat(waiter.wanted(), Origin::FOR_CALLER), false);
    }
    if (hold.get() == nullptr) {
      if (!std::exchange(blocked, true)) evictSpare();
      continue;
    }
    ++(hold->hit ? counted.hits : counted.misses);
    waiter.wanted().lastUsed = timer.now();
    if (!hold->hit) noteMiss(waiter.wanted());
    waiter.serve(kj::mv(hold));
  }
  startPending();
  // Starting a VM takes a moment of this thread, which a hit's first command should not wait for.
  scheduleRefill();
}

kj::Own<Scheduler::Hold> Scheduler::takeSpare(Line& line) {
  auto best =
      std::ranges::max_element(line.spares, {}, [](const auto& seat) { return seat->state; });
  if (best == line.spares.end()) return {};
  kj::Own<Seat> seat = kj::mv(*best);
  line.spares.erase(best);

  bool hit = seat->state == Seat::PARKED;
  seat->purpose = Origin::FOR_CALLER;
  seat->parking = nullptr;
  if (!hit && seat->machine.get() != nullptr) seat->machine->hurry();
  return kj::heap<Hold>(*this, kj::mv(seat), hit);
}

kj::Own<Scheduler::Seat> Scheduler::makeSeat(Line& line, Origin::Purpose purpose) {
  auto owned = kj::heap<Seat>(seats, line, purpose);
  Seat& seat = *owned;
  auto turn = kj::newPromiseAndFulfiller<void>();
  seat.turn = kj::mv(turn.fulfiller);
  load(line);
  // A seat that waits for a load takes no turn from those that could start.
  seat.ready = line.origin->whenStartable(purpose)
                   .then([this, &seat, turn = kj::mv(turn.promise)]() mutable {
                     if (seat.state == Seat::LOADING) seat.state = Seat::ADMITTED;
                     startPending();
                     return kj::mv(turn);
                   })
                   .then([&seat, origin = kj::addRef(*line.origin)]() mutable {
                     if (seat.state == Seat::RETIRING) kj::throwFatalException(unwanted());
                     seat.machine = origin->start(seat.purpose);
                     return seat.machine->whenReady();
                   })
                   .then([this, &seat] {
                     seat.state = Seat::READY;
                     startPending();
                   })
                   .fork();
  return owned;
}

void Scheduler::startPending() {
  uint32_t starting = std::ranges::count_if(seats, [](const Seat* seat) {
    return seat->state == Seat::STARTING && seat->purpose == Origin::FOR_CALLER;
  });
  for (Seat* seat : seats) {
    if (seat->state != Seat::ADMITTED) continue;
    if (seat->purpose == Origin::FOR_CALLER && starting++ >= capacity.parallelStarts) continue;
    seat->state = Seat::STARTING;
    seat->turn->fulfill();
  }
}

uint64_t Scheduler::reservedBytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, line] : lines)
    bytes += line.origin->isResident() ? line.origin->sharedBytes() : 0;
  for (const Seat* seat : seats) bytes += seat->bytes;
  return bytes;
}

uint64_t Scheduler::bytesToLoad(const Line& line) {
  return line.origin->isResident() ? 0 : line.origin->sharedBytes();
}

void Scheduler::load(Line& line) {
  if (line.origin->isResident()) return;
  // Whoever waits for the load hears of its failure. Once it is over, it can be undone for others.
  tasks.add(line.origin->load()
                .attach(kj::addRef(*line.origin))
                .catch_([](kj::Exception&&) {})
                .then([this] { scheduleRefill(); }));
}

bool Scheduler::makeRoomFor(const Line& wanted) {
  if (hasRoomFor(wanted)) return true;
  std::vector<Line*> idle;
  for (auto& [name, line] : lines) {
    auto isOurs = [&line = line](const Seat* seat) { return &seat->line == &line; };
    if (&line != &wanted && std::ranges::none_of(seats, isOurs)) idle.push_back(&line);
  }
  std::ranges::sort(idle, [](const Line* a, const Line* b) { return a->lastUsed < b->lastUsed; });
  for (Line* line : idle) {
    if (seats.size() < capacity.machines && !hasRoomFor(wanted)) line->origin->unload();
  }
  return hasRoomFor(wanted);
}

void Scheduler::requireFit(const std::string& name) const {
  const Origin& origin = *lines.at(name).origin;
  uint64_t needed = origin.sharedBytes() + origin.bytesPerFork();
  if (needed <= capacity.bytes) return;
  fail(code::POOL_FULL, "one fork of \"", name, "\" needs ", formatSize(needed),
       ", and the whole budget is ", formatSize(capacity.bytes),
       "; build it smaller, or raise `memory` in config.toml");
}

bool Scheduler::hasRoomFor(const Line& line) const {
  return seats.size() < capacity.machines &&
         reservedBytes() + bytesToLoad(line) + line.origin->bytesPerFork() <= capacity.bytes;
}

void Scheduler::evictSpare() {
  if (isFreeingRoom()) return;
  auto richest =
      std::ranges::max_element(lines, {}, [](auto& entry) { return entry.second.spares.size(); });
  Line& line = richest->second;
  if (!line.spares.empty()) trimSpares(line, line.spares.size() - 1);
}

bool Scheduler::isFreeingRoom() const {
  return std::ranges::count(seats, Seat::RETIRING, &Seat::state) > 0;
}

ptrdiff_t Scheduler::reclaimableSeats() const {
  return std::ranges::count_if(seats, [](const Seat* seat) {
    return seat->state == Seat::RETIRING || seat->purpose == Origin::AS_SPARE;
  });
}

void Scheduler::noteMiss(Line& line) {
  line.target = std::min(line.target + 1, line.range.max);
  line.shrinking = shrinkWhenQuiet(line).eagerlyEvaluate(nullptr);
}

kj::Promise<void> Scheduler::shrinkWhenQuiet(Line& line) {
  if (line.target <= line.range.min) return kj::READY_NOW;
  return timer.afterDelay(SHRINK_INTERVAL).then([this, &line] {
    line.target = std::max(line.target / 2, line.range.min);
    trimSpares(line, line.target);
    return shrinkWhenQuiet(line);
  });
}

void Scheduler::scheduleRefill() {
  if (std::exchange(refillScheduled, true)) return;
  tasks.add(timer.afterDelay(REFILL_DELAY).then([this] {
    if (!waiters.empty()) serveWaiters();
    refillScheduled = false;
    refill();
  }));
}

void Scheduler::refill() {
  uint32_t underWay = 0;
  for (auto& [name, line] : lines) underWay += line.spares.size() - line.parked();
  for (; !closed && waiters.empty() && underWay < capacity.parallelRefills; ++underWay) {
    // The template with the fewest goes first, so that none starves the rest.
    Line* poorest = nullptr;
    for (auto& [name, line] : lines) {
      if (line.spares.size() < line.target && timer.now() >= line.refillFrom && hasRoomFor(line) &&
          (poorest == nullptr || line.spares.size() < poorest->spares.size())) {
        poorest = &line;
      }
    }
    if (poorest == nullptr) break;
    addSpare(*poorest);
  }
  startPending();
  for (auto& [name, line] : lines) answerWarmers(line, underWay > 0);
}

void Scheduler::addSpare(Line& line) {
  Seat& seat = *line.spares.emplace_back(makeSeat(line, Origin::AS_SPARE));
  seat.parking = seat.ready.addBranch()
                     .then([&seat] { return seat.machine->rehearseAndPark(); })
                     .then([this, &line, &seat] {
                       seat.state = Seat::PARKED;
                       line.backOff = 0 * kj::SECONDS;
                       refill();
                       return seat.machine->whenEnded();
                     })
                     .eagerlyEvaluate([this, &line, &seat](kj::Exception&& cause) {
                       loseSpare(line, seat, cause);
                     });
}

void Scheduler::loseSpare(Line& line, Seat& seat, const kj::Exception& cause) {
  KJ_LOG(WARNING, "lost a spare", describe(cause).line());
  if (seat.state != Seat::PARKED) {
    for (auto& warmer : std::exchange(line.awaitingSpares, {})) warmer->reject(kj::cp(cause));
    line.backOff = kj::min(line.backOff * 2 + 1 * kj::SECONDS, LONGEST_BACK_OFF);
    line.refillFrom = timer.now() + line.backOff;
    tasks.add(timer.atTime(line.refillFrom).then([this] { refill(); }));
  }
  tasks.add(kj::mv(seat.parking));  // This is its callback, so it must not be dropped now.
  auto place = std::ranges::find(line.spares, &seat, [](auto& owned) { return owned.get(); });
  tasks.add(retire(kj::mv(*place), cause));
  line.spares.erase(place);
}

void Scheduler::trimSpares(Line& line, size_t most) {
  for (; line.spares.size() > most; line.spares.pop_back()) {
    tasks.add(retire(kj::mv(line.spares.back()), unwanted()));
  }
}

void Scheduler::answerWarmers(Line& line, bool isRefilling) {
  if (line.awaitingSpares.empty()) return;
  bool done = line.parked() >= line.range.min;
  if (!done && (isRefilling || isFreeingRoom())) return;
  for (auto& warmer : std::exchange(line.awaitingSpares, {})) {
    if (done) {
      warmer->fulfill();
    } else {
      warmer->reject(
          fullError(text("only ", line.parked(), " of ", line.range.min, " spares fit")));
    }
  }
}

kj::Exception Scheduler::fullError(const std::string& what) const {
  return error(code::POOL_FULL, what, ": the host is full, with ", seats.size(), " of ",
               capacity.machines, " VMs and ", formatSize(reservedBytes()), " of ",
               formatSize(capacity.bytes),
               " reserved; release forks, or raise `max_forks` or `memory`"
               " in config.toml");
}

kj::Promise<void> Scheduler::retire(kj::Own<Seat> seat, const kj::Exception& cause) {
  seat->state = Seat::RETIRING;
  seat->parking = nullptr;
  auto destroy = [&seat = *seat, cause]() -> kj::Promise<void> {
    seat.ready = nullptr;
    if (seat.machine.get() == nullptr) return kj::READY_NOW;
    return seat.machine->destroy(cause);
  };
  // A VM that has just been made may still be on its way to the seat, and must be destroyed too.
  auto destroyed =
      seat->machine.get() != nullptr ? kj::evalNow(kj::mv(destroy)) : kj::evalLast(kj::mv(destroy));
  auto gone = destroyed.attach(kj::mv(seat))
                  .catch_([](kj::Exception&& failure) {
                    KJ_LOG(WARNING, "a VM did not end cleanly", describe(failure).line());
                  })
                  .then([this] {
                    serveWaiters();
                    if (seats.empty() && emptied.get() != nullptr) emptied->fulfill();
                  })
                  .fork();
  tasks.add(gone.addBranch());  // It goes on even if nobody waits.
  return gone.addBranch();
}

kj::Promise<void> Scheduler::close() {
  closed = true;
  while (!waiters.empty()) waiters.front()->refuse(stopping());
  for (auto& [name, line] : lines) {
    trimSpares(line, 0);
    for (auto& warmer : std::exchange(line.awaitingSpares, {})) warmer->reject(stopping());
  }
  if (seats.empty()) return kj::READY_NOW;
  auto empty = kj::newPromiseAndFulfiller<void>();
  emptied = kj::mv(empty.fulfiller);
  return kj::mv(empty.promise);
}

uint32_t Scheduler::parkedSpares(const std::string& name) const {
  auto line = lines.find(name);
  return line != lines.end() ? line->second.parked() : 0;
}

Scheduler::Totals Scheduler::totals() const {
  Totals totals = counted;
  totals.queued = waiters.size();
  totals.reservedBytes = reservedBytes();
  for (const auto& [name, line] : lines) totals.parked += line.parked();
  return totals;
}

void Scheduler::taskFailed(kj::Exception&& exception) { KJ_LOG(ERROR, exception); }

}  // namespace fcvm
