// Preloaded, it makes a server that would listen on all interfaces listen on 127.0.0.1 alone.
// torchrun has no setting for that.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t size) {
  const struct sockaddr* address = given.__sockaddr__;
  struct sockaddr_in four;
  struct sockaddr_in6 six;
  if (address->sa_family == AF_INET && given.__sockaddr_in__->sin_addr.s_addr == INADDR_ANY) {
    four = *given.__sockaddr_in__;
    inet_pton(AF_INET, "127.0.0.1", &four.sin_addr);
    address = (const struct sockaddr*)&four;
  }
  if (address->sa_family == AF_INET6 &&
      IN6_IS_ADDR_UNSPECIFIED(&given.__sockaddr_in6__->sin6_addr)) {
    six = *given.__sockaddr_in6__;
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &six.sin6_addr);
    address = (const struct sockaddr*)&six;
  }
  return syscall(SYS_bind, socket, address, size);
}
