/* Stands where Nsight does: it takes NVTX's ranges, and prints each one as it ends. */

#include <stdio.h>

static __thread char open[256];

static int push(const char *text) { return snprintf(open, sizeof open, "%s", text), 0; }
static int pop(void) { return fprintf(stderr, "range: %s\n", open), 0; }

typedef struct {
  size_t size;
  int (*functions)(int module, void ****table, unsigned *count);
} Callbacks;

int InitializeInjectionNvtx2(const Callbacks *(*exports)(unsigned)) {
  enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11 };
  void ***table;
  unsigned count;
  if (!exports(CALLBACKS)->functions(CORE, &table, &count)) return 0;
  *table[RANGE_PUSH_A] = push, *table[RANGE_POP] = pop;
  return 1;
}
