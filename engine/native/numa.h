// Places memory and threads on a NUMA node. Placement only affects speed, and containers may deny
// the system calls, so nothing here reports a failure.
#pragma once

#include <cstddef>
#include <vector>

namespace tierctl {

constexpr int kNoNumaNode = -1;

// Allocates the range's new pages on `node` while that has free memory, and moves there the pages
// that only this process maps. Does nothing if the user has set a memory policy, as with numactl.
void prefer_numa_node(void* data, size_t size, int node);

// Returns the node that holds the page at `address`, or kNoNumaNode if Linux does not tell.
int numa_node_of(const void* address);

// Restricts the calling thread to those of `cpus` that it is allowed to use, unless there are fewer
// than `at_least` of them.
void restrict_thread_to(const std::vector<unsigned>& cpus, size_t at_least);

}  // namespace tierctl
