#include "numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace tierctl {
namespace {

constexpr int kMaxNodes = 1024, kBitsInWord = sizeof(unsigned long) * CHAR_BIT;

bool has_default_policy() {
  int mode = 0;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL) == 0 && mode == MPOL_DEFAULT;
}

}  // namespace

void prefer_numa_node(void* data, size_t size, int node) {
  if (node < 0 || node >= kMaxNodes || !has_default_policy()) return;
  unsigned long nodes[kMaxNodes / kBitsInWord] = {};
  nodes[node / kBitsInWord] = 1UL << node % kBitsInWord;
  // Linux reads one bit fewer than it is told.
  syscall(SYS_mbind, data, size, long{MPOL_PREFERRED}, nodes, kMaxNodes + 1UL, long{MPOL_MF_MOVE});
}

int numa_node_of(const void* address) {
  int node = 0;
  const long flags = MPOL_F_NODE | MPOL_F_ADDR;
  return syscall(SYS_get_mempolicy, &node, nullptr, 0UL, address, flags) == 0 ? node : kNoNumaNode;
}

void restrict_thread_to(const std::vector<unsigned>& cpus, size_t at_least) {
  cpu_set_t allowed, chosen;
  if (cpus.empty() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  CPU_ZERO(&chosen);
  for (const unsigned cpu : cpus) {
    if (cpu < CPU_SETSIZE && CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &chosen);
  }
  if (static_cast<size_t>(CPU_COUNT(&chosen)) < at_least) return;
  sched_setaffinity(0, sizeof chosen, &chosen);
}

}  // namespace tierctl
