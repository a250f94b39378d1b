#pragma once
// Sizes and durations as people write them.

#include <kj/time.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace fcvm {

constexpr uint64_t KIB = 1024;
constexpr uint64_t MIB = 1024 * KIB;
constexpr uint64_t GIB = 1024 * MIB;
constexpr uint64_t LONGEST_MS = 3650 * 86'400'000ULL;

// "512M", "512MiB", "1g", "1.5 GiB". Every unit is a power of 1024, and one is required.
uint64_t parseSize(std::string_view written);
// "250ms", "90s", "30m", "2h", "1d", "1h30m". A bare number is seconds.
std::chrono::milliseconds parseDuration(std::string_view written);

// A caller's number as a delay that cannot overflow a timer.
inline kj::Duration boundedMilliseconds(uint64_t count) {
  return static_cast<int64_t>(std::min<uint64_t>(count, LONGEST_MS)) * kj::MILLISECONDS;
}

std::string formatSize(uint64_t bytes);
std::string formatDuration(std::chrono::milliseconds duration);

}  // namespace fcvm
