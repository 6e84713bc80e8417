/* A tuner of the version in VERSION. It wants a ring with Simple, in one block, for an all-reduce of 1 KiB or more,
 * even where it is told that a ring cannot serve. */

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

typedef void (*Log)(int, unsigned long, const char *, int, const char *, ...);
static Log say;

#if VERSION >= 5
static int start(void **context, uint64_t id, size_t ranks, size_t hosts, Log log, int *domains, double *constants) {
  assert(id && (size_t)domains[0] == hosts);
  constants[VERSION >= 7 ? 158 : 143] = 1;
#else
static int start(size_t ranks, size_t hosts, Log log, void **context) {
#endif
  *context = &say, say = log;
  say(3, 0, __FILE__, __LINE__, "the test tuner has %zu ranks on %zu hosts", ranks, hosts);
  return 0;
}

enum { ALL_REDUCE = 4, RING = 1, NVLS = 4, SIMPLE = 2 };

#if VERSION >= 3
static int advise(void *context, int function, size_t bytes, int together, float (*costs)[3], int algorithms, int protocols,
#if VERSION >= 4
                  int registered,
#endif
                  int *blocks) {
  assert(context == &say && together == 1 && algorithms == 7 && protocols == 3 && costs[NVLS][SIMPLE] == -1);
  if (function == ALL_REDUCE && bytes >= 1024) costs[RING][SIMPLE] = 0, *blocks = 1;
  return 0;
}
#else
static int advise(void *context, int function, size_t bytes, int collnet, int nvls, int together, int *algorithm, int *protocol, int *blocks) {
  assert(context == &say && together == 1 && !collnet && !nvls);
  if (function == ALL_REDUCE && bytes >= 1024) *algorithm = RING, *protocol = SIMPLE, *blocks = 1;
  return 0;
}
#endif

static int finish(void *context) {
  assert(context == &say);
  say(3, 0, __FILE__, __LINE__, "the test tuner has finished");
  return 0;
}

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclTunerPlugin_v, version)
void *TABLE(VERSION)[] = {"Test", start, advise, finish, NULL};
