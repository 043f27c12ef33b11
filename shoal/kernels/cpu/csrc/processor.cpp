#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace shoal {

#if defined(__x86_64__)

namespace avx512vnni { extern const OpTable table; }
namespace avx512 { extern const OpTable table; }
namespace avxvnni { extern const OpTable table; }
namespace avx2 { extern const OpTable table; }

namespace {

struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Features(unsigned page) { __get_cpuid_count(7, page, &eax, &ebx, &ecx, &edx); }
};

bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux makes a process ask
  return (Features(0).edx & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<InstructionSet> instruction_sets() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (may_use_amx()) sets.push_back({"amx", &avx512vnni::table, true});
      if (__builtin_cpu_is("amd")) sets.push_back({"zen4", &avx512vnni::table, false, true});
      sets.push_back({"avx512vnni", &avx512vnni::table});
    }
    sets.push_back({"avx512", &avx512::table});
  }
  if (Features(1).eax & 1 << 4) sets.push_back({"avxvnni", &avxvnni::table});
  sets.push_back({"avx2", &avx2::table, false, true});
  return sets;
}

#else

namespace neondot { extern const OpTable table; }
namespace neon { extern const OpTable table; }

std::vector<InstructionSet> instruction_sets() {
#if defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack HWCAP2_I8MM
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP, has_i8mm = getauxval(AT_HWCAP2) & kI8mm;
#else
  const bool has_dot = true;  // Apple's processors all have it
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
#endif
  std::vector<InstructionSet> sets;
  if (has_dot && has_i8mm) sets.push_back({"neoni8mm", &neondot::table, true});
  if (has_dot) sets.push_back({"neondot", &neondot::table});
  sets.push_back({"neon", &neon::table});
  return sets;
}

#endif

}  // namespace shoal
