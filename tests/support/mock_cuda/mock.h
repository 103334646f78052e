// What the mock's C files share. They free no handle, since a test is short.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))
// Stores a result and returns success, which is zero in every library.
#define GIVE(target, value) return *(target) = (value), 0

typedef struct {
  long first, second;
  char text[128];
} Reply;

struct CUfunc_st {
  long handle, parameters;
};

// connection.c

// Has the server run a method of `Cards`. The reply may be null.
CUresult request(Reply* reply, const char* format, ...) PRINTF(2);
char* formatted(const char* format, ...) PRINTF(1);

// devices.c

int current_card(void);  // -1 in a thread that has no context.
// What a kernel's fault has left. As on a card, the context then gives it for every call.
CUresult* lasting_error(void);

// streams.c

// Runs a method with the stream's card and `arguments`, or records that if the stream captures.
CUresult enqueue(CUstream stream, CUgraphNodeType type, const char* method, char* arguments);
int is_capturing(void);  // In this thread.
