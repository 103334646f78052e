// Starts server.py and talks to it. The cards' memory is a sparse file that both processes map.
#include "mock.h"

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static const size_t ADDRESS_SPACE = 1ul << 38;
enum { MEMORY_FILE = 3, REQUESTS = 4 };  // The server's descriptors.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* replies;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "The mock driver could not %s.\n", what);
  abort();
}

// The same file, under a number that the server's descriptors cannot clash with.
static int out_of_the_way(int descriptor) {
  int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, REQUESTS + 1);
  close(descriptor);
  return moved;
}

static FILE* start_server(void) {
  int memory = out_of_the_way(memfd_create("cards", 0)), ends[2];
  require(!ftruncate(memory, ADDRESS_SPACE), "make the cards' memory");
  void* base = mmap(0, ADDRESS_SPACE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  require(base != MAP_FAILED, "map the cards' memory");
  require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "make a socket");
  int theirs = out_of_the_way(ends[1]);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, memory, MEMORY_FILE);
  posix_spawn_file_actions_adddup2(&actions, theirs, REQUESTS);
  char* command[] = {getenv("MOCK_CUDA_PYTHON"), "-m", "tests.support.mock_cuda.server",
                     formatted("%lu", (unsigned long)base), 0};
  require(!posix_spawn(0, command[0], &actions, 0, command, environ), "start its server");
  close(theirs);
  return fdopen(ends[0], "r");
}

CUresult request(Reply* reply, const char* format, ...) {
  Reply unwanted;
  char line[256];
  va_list values;
  va_start(values, format);
  pthread_mutex_lock(&lock);
  if (!replies) replies = start_server();
  vdprintf(fileno(replies), format, values);
  dprintf(fileno(replies), "\n");
  require(fgets(line, sizeof line, replies) != 0, "hear from its server");
  pthread_mutex_unlock(&lock);
  va_end(values);

  int status;
  if (!reply) reply = &unwanted;
  reply->text[0] = 0;
  sscanf(line, "%d %ld %ld %127[^\n]", &status, &reply->first, &reply->second, reply->text);
  return status;
}

char* formatted(const char* format, ...) {
  char* text;
  va_list values;
  va_start(values, format);
  require(vasprintf(&text, format, values) >= 0, "format a request");
  va_end(values);
  return text;
}
