#include "owners.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace tierctl {

bool is_own_path(const std::string& path) {
  const uid_t user = geteuid();
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    struct stat status;
    if (lstat(path.substr(0, end).c_str(), &status) != 0) return errno == ENOENT;
    if (S_ISLNK(status.st_mode) || (status.st_uid != user && status.st_uid != 0)) return false;
  }
  return true;
}

}  // namespace tierctl
