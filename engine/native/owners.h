// Checks the owners along a path in one call, so that Python releases its GIL only once for that.
#pragma once

#include <string>

namespace tierctl {

// Whether all that exists of an absolute path belongs to this user or to root, and has no link.
bool is_own_path(const std::string& path);

}  // namespace tierctl
