/* The CollNet side of net.c, which it follows in one file. A group's members sum in software, through memory that they share.
 *
 * COLLNET is 1 for a sound plugin. With 2 its sums are wrong, with 3 the second member fails to connect while the others wait, and with 4
 * it lacks bfloat16. */

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

#define MEMBERS 8
#define FLOAT16 6
#define FLOAT32 7
#define BFLOAT16 9
#if VERSION >= 9
typedef size_t Count;
#else
typedef int Count;
#endif

typedef struct { atomic_uint joined, given, taken; char data[REQUESTS][MAX_BYTES]; } Member;
typedef struct { int process, file; } Place;
typedef struct Group Group;
typedef struct { Group *group; char *data, *held; size_t count; int type, is_flush; } Sum;
struct Group { Member *members; int size, own, calls, regions; Sum sums[REQUESTS]; Sum *unflushed[2 * REQUESTS]; unsigned summed, flushed; };
typedef struct { char *memory; size_t bytes; int kind; } Region;

#if VERSION >= 11
static int start_collnet(void **context, uint64_t id, Log log) {
  assert(id);
  *context = &say;
#else
static int start_collnet(Log log) {
  static int starts;
  assert(!starts++);
#endif
  need_context();
  assert(log);
  return 0;
}

static int finish_collnet(void *context) {
  assert(VERSION >= 11 && context == &say);
  need_context();
  return 0;
}

static int listen_for_group(CONTEXT int device, Place *place, Place **listener) {
  CHECK_CONTEXT;
  assert(device == 0 || device == 1);
  *place = (Place){getpid(), memfd_create("collnet", 0)};
  *listener = memcpy(malloc(sizeof *place), place, sizeof *place);
  return ftruncate(place->file, MEMBERS * sizeof(Member)) ? FAILED : 0;
}

static int shut_listener(Place *listener) {
  close(listener->file);
  return free(listener), 0;
}

static int join(Place **places, int size, int own, Place *listener, Group **made) {
  assert(size <= MEMBERS && !memcmp(places[own], listener, sizeof *listener));
  wait_for_kernels();
  if (COLLNET == 3 && own == 1) return FAILED;
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", places[0]->process, places[0]->file);
  const int file = open(path, O_RDWR);
  if (file < 0) return FAILED;
  Member *members = mmap(NULL, MEMBERS * sizeof(Member), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  members[own].joined = 1;
  for (int at = 0; at < size; at++) {
    while (!members[at].joined) usleep(1000);
  }
  *(*made = malloc(sizeof **made)) = (Group){members, size, own};
  return 0;
}

static int offers(int type, int operator, int *does) {
  return *does = operator == 0 && (type == FLOAT16 || type == FLOAT32 || (type == BFLOAT16 && COLLNET != 4)), 0;
}

static int enrol_in_group(Group *group, char *memory, size_t bytes, int kind, Region **region) {
  assert(kind == 1 || (kind == 2 && ON_GPU));
  wait_for_kernels();
  *(*region = malloc(sizeof **region)) = (Region){memory, bytes, kind};
  group->regions++;
  return 0;
}

static int enrol_dmabuf_in_group(Group *group, char *memory, size_t bytes, int kind, uint64_t offset, int file, Region **region) {
  assert(offset % 4096 == 0 && offset + bytes <= (uint64_t)lseek(file, 0, SEEK_END));
  return enrol_in_group(group, memory, bytes, kind, region);
}

static int withdraw_from_group(Group *group, Region *region) {
  assert(group->regions--);
  return free(region), 0;
}

static size_t size_of(int type) { return type == FLOAT32 ? 4 : 2; }

static float widen(const char *data, size_t at, int type) {
  if (type != BFLOAT16) return type == FLOAT32 ? ((float *)data)[at] : ((_Float16 *)data)[at];
  union { uint32_t bits; float value; } it = {(uint32_t)((uint16_t *)data)[at] << 16};
  return it.value;
}

static void narrow(char *data, size_t at, int type, float value) {
  union { float value; uint32_t bits; } it = {value};
  if (type == FLOAT32) ((float *)data)[at] = value;
  else if (type == FLOAT16) ((_Float16 *)data)[at] = value;
  else ((uint16_t *)data)[at] = (it.bits + 0x7fff + (it.bits >> 16 & 1)) >> 16;
}

static int post_sum(Group *group, char *from, char *to, Count count, int type, int operator, Region *region, Region *other, Sum **request) {
  Member *own = &group->members[group->own];
  const size_t bytes = count * size_of(type);
  int is_offered;
  offers(type, operator, &is_offered);
  assert(is_offered && count > 0 && bytes <= MAX_BYTES && own->given - own->taken < REQUESTS);
  assert(region == other && from == to && from >= region->memory && from + bytes <= region->memory + region->bytes);
  need_context();
  *request = NULL;
  for (int at = 0; at < group->size; at++) {
    if (own->given - group->members[at].taken == REQUESTS) return 0;
  }
  if (++group->calls % 5 == 0) return 0;
  memcpy(own->data[own->given % REQUESTS], from, bytes);
  *(*request = &group->sums[own->given % REQUESTS]) = (Sum){group, to, region->kind == 2 ? malloc(bytes) : to, count, type};
  own->given++;
  return 0;
}

static int flush_sum(Group *group, char *data, int bytes, Region *region, Sum **request) {
  assert(group->flushed != group->summed && region->kind == 2);
  *request = group->unflushed[group->flushed++ % (2 * REQUESTS)];
  assert((*request)->data == data && (*request)->count * size_of((*request)->type) == (size_t)bytes);
  return (*request)->is_flush = 1, 0;
}

static int test_sum(Sum *it, int *done, int *bytes) {
  Group *group = it->group;
  Member *own = &group->members[group->own];
  *bytes = it->count * size_of(it->type);
  if (it->is_flush) {
    if ((*done = ++group->calls % 2)) memcpy(it->data, it->held, *bytes), free(it->held), free(it);
    return 0;
  }
  assert(own->taken != own->given && it == &group->sums[own->taken % REQUESTS]);
  for (int at = 0; at < group->size; at++) {
    if (!(*done = group->members[at].given != own->taken)) return 0;
  }
  for (size_t element = 0; element < it->count; element++) {
    float sum = COLLNET == 2;
    for (int at = 0; at < group->size; at++) sum += widen(group->members[at].data[own->taken % REQUESTS], element, it->type);
    narrow(it->held, element, it->type, sum);
  }
  if (it->held != it->data) group->unflushed[group->summed++ % (2 * REQUESTS)] = memcpy(malloc(sizeof *it), it, sizeof *it);
  own->taken++;
  return 0;
}

static int shut_group(Group *group) {
  assert(!group->regions);
  wait_for_kernels();
  munmap(group->members, MEMBERS * sizeof(Member));
  return free(group), 0;
}

#define COLLNET_TABLE(version) JOIN(ncclCollNetPlugin_v, version)
void *COLLNET_TABLE(VERSION)[] = {
    "Software", start_collnet, count, describe, listen_for_group, join, offers, enrol_in_group, enrol_dmabuf_in_group, withdraw_from_group,
    post_sum, NULL, NULL, flush_sum, test_sum, shut_group, shut_listener, NULL, finish_collnet,
};
