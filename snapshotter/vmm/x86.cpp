#include "snapshotter/vmm/x86.h"

#include <cpuid.h>
#include <kj/debug.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <x86intrin.h>

#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "common/error.h"

namespace fcvm::arch {
namespace {

enum Register { EAX, EBX, ECX, EDX };

std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> out{};
  __get_cpuid(leaf, &out[EAX], &out[EBX], &out[ECX], &out[EDX]);
  return out;
}

struct ClockPair {
  uint64_t ticks;
  std::chrono::steady_clock::time_point time;
};

// The tightest of several readings, since any one may be interrupted.
ClockPair readClocks() {
  ClockPair best{};
  uint64_t tightest = UINT64_MAX;
  for (int attempt = 0; attempt < 20; ++attempt) {
    uint64_t before = __rdtsc();
    auto time = std::chrono::steady_clock::now();
    uint64_t spread = __rdtsc() - before;
    if (spread < tightest) {
      tightest = spread;
      best = {before + spread / 2, time};
    }
  }
  return best;
}

}  // namespace

bool hasHardwareVirtualization() {
  constexpr unsigned VMX = 1U << 5;
  constexpr unsigned SVM = 1U << 2;
  return (cpuid(1)[ECX] & VMX) != 0 || (cpuid(0x80000001)[ECX] & SVM) != 0;
}

bool isEmulated() {
  std::array<unsigned, 4> out{};
  __cpuid(0x40000000, out[EAX], out[EBX], out[ECX], out[EDX]);
  return std::memcmp(&out[EBX], "TCGTCGTCGTCG", 12) == 0;
}

std::string cpuModel() {
  std::array<char, 49> brand{};
  for (size_t part = 0; part < 3; ++part) {
    std::memcpy(&brand[16 * part], cpuid(0x80000002 + part).data(), 16);
  }
  return text(printable(brand.data()), ", signature ", kj::hex(cpuid(1)[EAX]));
}

uint32_t measureTscKhz() {
  ClockPair start = readClocks();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  ClockPair end = readClocks();
  std::chrono::duration<double, std::milli> elapsed = end.time - start.time;
  return static_cast<uint32_t>(static_cast<double>(end.ticks - start.ticks) / elapsed.count());
}

long injectIoctlThenClose(pid_t pid, int fd, unsigned long request, unsigned long argument) {
  // syscall; xchg eax, ebx; syscall; int3. Both calls take `fd` from rdi.
  constexpr unsigned long CODE = 0xcc'050f'93'050f;

  user_regs_struct saved{};
  KJ_SYSCALL(ptrace(PTRACE_GETREGS, pid, nullptr, &saved));
  long savedCode = ptrace(PTRACE_PEEKTEXT, pid, saved.rip, nullptr);
  user_regs_struct registers = saved;
  registers.rax = SYS_ioctl;
  registers.rbx = SYS_close;
  registers.rdi = fd;
  registers.rsi = request;
  registers.rdx = argument;
  KJ_SYSCALL(ptrace(PTRACE_POKETEXT, pid, saved.rip, CODE));
  KJ_SYSCALL(ptrace(PTRACE_SETREGS, pid, nullptr, &registers));

  KJ_SYSCALL(ptrace(PTRACE_CONT, pid, nullptr, nullptr));
  siginfo_t stop{};
  KJ_SYSCALL(waitid(P_PID, pid, &stop, WSTOPPED | WEXITED | WNOWAIT));
  KJ_REQUIRE(stop.si_code == CLD_TRAPPED && stop.si_status == SIGTRAP, "the VMM died as it began");

  KJ_SYSCALL(ptrace(PTRACE_GETREGS, pid, nullptr, &registers));
  KJ_SYSCALL(ptrace(PTRACE_POKETEXT, pid, saved.rip, savedCode));
  KJ_SYSCALL(ptrace(PTRACE_SETREGS, pid, nullptr, &saved));
  return static_cast<int>(registers.rbx);
}

}  // namespace fcvm::arch
