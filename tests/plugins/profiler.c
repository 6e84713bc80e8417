/* A profiler of the version in VERSION. It asks for collectives and transfers, logs them, and checks their nesting.
 * From v8 on it asks for times, and checks them too. */

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

typedef void (*Log)(int, unsigned long, const char *, int, const char *, ...);
static Log say;
#define SAY(...) say(3, 0, __FILE__, __LINE__, __VA_ARGS__)

enum { GROUP = 1, COLLECTIVE = 2, TRANSFER = 4, GROUP_API = 256, COLLECTIVE_API = 512, TRANSFER_API = 1024 };

typedef struct { int rank, open; } Context;
typedef struct { Context *context; uint64_t kind, start; } Handle;

typedef struct {
  uint64_t kind;
  Handle *parent;
  int rank;
#if VERSION >= 8
  uint64_t time, uncertainty;
#endif
  union {
    struct {
      uint64_t number;
      const char *function;
      void *from, *to;
      size_t count;
      int root;
      const char *type;
      uint8_t blocks, warps;
      const char *algorithm, *protocol;
      Handle *group;
      const char *variant;
      bool symmetric;
      uint64_t tag;
    } collective;
    struct { const char *function; void *buffer; const char *type; size_t count; int peer; } transfer;
  };
} Event;

static int start(Context **context, uint64_t id, int *mask, const char *name, int hosts, int ranks, int rank, Log log,
                 uint32_t *clock) {
  if (VERSION >= 8) *clock = 1;
  assert(id && name && hosts <= ranks && rank < ranks);
  *context = calloc(1, sizeof **context);
  (*context)->rank = rank, *mask = COLLECTIVE | TRANSFER, say = log;
  return 0;
}

static int start_event(Context *context, Handle **handle, Event *event) {
  assert(event->rank == context->rank);
  if (event->kind == COLLECTIVE) {
    __auto_type it = event->collective;
    assert(event->parent->kind == COLLECTIVE_API && it.group->kind == GROUP);
    SAY("%s of %zu %s by %s %s in %d blocks, call %d, tag %d", it.function, it.count, it.type, it.algorithm, it.protocol,
        it.blocks, (int)it.number, VERSION >= 7 ? (int)it.tag : 0);
  } else if (event->kind == TRANSFER) {
    __auto_type it = event->transfer;
    assert(event->parent->kind == TRANSFER_API && it.buffer);
    SAY("%s of %zu %s with rank %d", it.function, it.count, it.type, it.peer);
  } else if (event->kind & (COLLECTIVE_API | TRANSFER_API)) {
    assert(event->parent->kind == GROUP_API);
  }
  *handle = malloc(sizeof **handle);
  **handle = (Handle){context, event->kind};
  context->open++;
#if VERSION >= 8
  (*handle)->start = event->time;
#endif
  return 0;
}

static int stop_event(Handle *handle, Event *end) {
#if VERSION >= 8
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  assert(0 < handle->start && handle->start <= end->time && end->time <= now.tv_sec * 1000000000ull + now.tv_nsec);
#endif
  handle->context->open--;
  free(handle);
  return 0;
}

static int finish(Context *context) {
  assert(!context->open);
  free(context);
  SAY("the test profiler has finished");
  return 0;
}

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclProfiler_v, version)
void *TABLE(VERSION)[] = {"Test", start, start_event, stop_event, NULL, finish};
