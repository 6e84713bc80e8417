/* A strict net plugin on Unix sockets, of the version in VERSION. It often says "not yet", and it ends the process if
 * it is misused. With ON_GPU it takes GPU memory by dmabuf, where data shows only after a flush.
 *
 * It has the habits of plugins for real NICs. In a process with a GPU it needs a current context, and it waits for all
 * running kernels when it connects, registers and closes. It also starts a thread that never ends. */

#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef ON_GPU
#define ON_GPU 0
#endif
#ifndef MAX_BYTES
#define MAX_BYTES (1 << 20)
#endif
#ifndef MAX_CONNECTIONS
#define MAX_CONNECTIONS 4096
#endif
#ifndef NEVER_CONNECTS
#define NEVER_CONNECTS 0
#endif
#define FAILED 2
#define REQUESTS 8

#if VERSION >= 9
typedef size_t Size;
#else
typedef int Size;
#endif
#if VERSION >= 8
typedef size_t RegionSize;
#else
typedef int RegionSize;
#endif
#if VERSION >= 7
#define OFFLOAD , void **offload
#define CHECK_OFFLOAD assert(!*offload)
#else
#define OFFLOAD
#define CHECK_OFFLOAD
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__,
#else
#define FROM_10(...)
#endif
#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT assert(context == &say)
#else
#define CONTEXT
#define CHECK_CONTEXT
#endif

typedef void (*Log)(int, unsigned long, const char *, int, const char *, ...);
static Log say;

typedef struct {
  char *name, *pci_path;
  uint64_t guid;
  int pointers;
#if VERSION >= 8
  int registers_globally;
#endif
#if VERSION >= 9
  int forces_flush;
#endif
  int megabits, port;
  float latency;
  int max_connections, max_receives;
#if VERSION >= 7
  int offload, offload_version;
#endif
#if VERSION >= 9
  int part_count, parts[VERSION >= 12 ? 8 : 4];
  size_t max_bytes, max_collective_bytes;
#endif
} Properties;

typedef struct { struct sockaddr_un name; socklen_t length; int calls; } Address;
typedef struct Link Link;
/* On the socket, a message is its length and then its bytes. */
typedef struct { Link *link; char *data, *held; size_t room, moved; int length; } Request;
struct Link { int socket, sends, calls, registered; char *memory; size_t bytes; unsigned first, next; Request requests[REQUESTS], ended; };

/* Null in a process with no GPU. */
static int (*get_context)(void **), (*allocate)(uint64_t *, size_t), (*release)(uint64_t);

static void *idle(void *unused) {
  for (;;) usleep(2000);
  return unused;
}

static void load(void) {
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, idle, NULL));
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return;
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
  assert(cuda);
  get_context = dlsym(cuda, "cuCtxGetCurrent"), allocate = dlsym(cuda, "cuMemAlloc_v2"), release = dlsym(cuda, "cuMemFree_v2");
}

static void need_context(void) {
  void *context = NULL;
  assert(!get_context || (!get_context(&context) && context));
}

static void wait_for_kernels(void) {
  uint64_t memory;
  need_context();
  assert(!allocate || (!allocate(&memory, 4096) && !release(memory)));
}

#if VERSION >= 11
static int start(void **context, uint64_t id, int *traffic_class, Log log, void *on_event) {
  assert(id && *traffic_class == -1 && on_event);
  *context = &say;
#else
static int start(Log log) {
  assert(!say);
#endif
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  need_context();
  say = log;
  say(3, 0, __FILE__, __LINE__, "the test net v%d has started", VERSION);
  return 0;
}

static int finish(void *context) {
  assert(VERSION >= 11 && context == &say);
  need_context();
  say(3, 0, __FILE__, __LINE__, "the test net has finished");
  return 0;
}

static int count(int *devices) { return *devices = 2, 0; }

static int describe(int device, Properties *it) {
  *it = (Properties){.name = device ? "test1" : "test0", .pointers = ON_GPU ? 7 : 1, .megabits = 8000, .max_connections = MAX_CONNECTIONS};
#if VERSION >= 9
  it->part_count = it->parts[0] = 1, it->max_bytes = MAX_BYTES;
#endif
  return 0;
}

static Link *link_of(int socket, int sends) {
  wait_for_kernels();
  Link *link = calloc(1, sizeof *link);
  link->socket = socket, link->sends = sends;
  return link;
}

static int open_listener(CONTEXT int device, Address *address, Link **listener) {
  CHECK_CONTEXT;
  assert(device == 0 || device == 1);
  *listener = link_of(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), 0);
  *address = (Address){.name.sun_family = AF_UNIX, .length = sizeof address->name};
  struct sockaddr *name = (struct sockaddr *)&address->name;
  int fd = (*listener)->socket;
  return bind(fd, name, sizeof(sa_family_t)) || listen(fd, 1) || getsockname(fd, name, &address->length) ? FAILED : 0;
}

static int dial(CONTEXT int device,
#if VERSION == 10
                int *traffic_class,
#endif
                Address *address, Link **link OFFLOAD) {
  CHECK_CONTEXT;
  CHECK_OFFLOAD;
  assert(device == 0 || device == 1);
  if (NEVER_CONNECTS || ++address->calls < 3) return 0;
  *link = link_of(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), 1);
  return connect((*link)->socket, (struct sockaddr *)&address->name, address->length) ? FAILED : 0;
}

static int answer(Link *listener, Link **link OFFLOAD) {
  CHECK_OFFLOAD;
  int socket = accept(listener->socket, NULL, NULL);
  if (socket >= 0) *link = link_of(socket, 0);
  return socket >= 0 || errno == EAGAIN ? 0 : FAILED;
}

static int enrol(Link *link, char *memory, RegionSize bytes, int kind, void **region) {
  assert(kind == (ON_GPU ? 2 : 1) && !link->registered++);
  wait_for_kernels();
  link->memory = memory, link->bytes = bytes, *region = &link->memory;
  return 0;
}

static int enrol_dmabuf(Link *link, char *memory, size_t bytes, int kind, uint64_t offset, int file, void **region) {
  assert(offset % 4096 == 0 && offset + bytes <= (uint64_t)lseek(file, 0, SEEK_END));
  return enrol(link, memory, bytes, kind, region);
}

static int withdraw(Link *link, void *region) {
  assert(region == &link->memory && link->registered--);
  return 0;
}

static int post(Link *link, char *data, size_t bytes, void *region, Request **request) {
  assert(region == &link->memory && data >= link->memory && data + bytes <= link->memory + link->bytes);
  assert(bytes <= MAX_BYTES && link->next - link->first < REQUESTS);
  need_context();
  *request = ++link->calls % 5 ? &link->requests[link->next++ % REQUESTS] : NULL;
  if (*request) **request = (Request){link, data, ON_GPU && !link->sends ? malloc(bytes) : data, bytes, 0, bytes};
  return 0;
}

static int post_send(Link *link, char *data, Size bytes, int tag, void *region, FROM_10(void *event) Request **request) {
  assert(link->sends && tag == 0);
  return post(link, data, bytes, region, request);
}

static int post_receive(Link *link, int n, char **data, Size *bytes, int *tags, void **regions, FROM_10(void **events) Request **request) {
  assert(!link->sends && n == 1 && *tags == 0);
  return post(link, *data, *bytes, *regions, request);
}

static int flush(Link *link, int n, char **data, int *bytes, void **regions, Request **request) {
  assert(ON_GPU && n == 1 && *data == link->ended.data && *bytes == link->ended.length && *regions == &link->memory);
  return *request = &link->ended, 0;
}

static int test(Request *it, int *done, int *bytes) {
  Link *link = it->link;
  if (it == &link->ended) {
    if ((*done = ++link->calls % 2)) memcpy(it->data, it->held, it->length);
    return 0;
  }
  assert(link->first != link->next && it == &link->requests[link->first % REQUESTS]);
  const size_t head = sizeof it->length;
  while (it->moved < head || it->moved < head + it->length) {
    char *at = it->moved < head ? (char *)&it->length + it->moved : it->held + it->moved - head;
    size_t left = (it->moved < head ? head : head + it->length) - it->moved;
    assert(it->moved < head || (size_t)it->length <= it->room);
    ssize_t moved = link->sends ? send(link->socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(link->socket, at, left, MSG_DONTWAIT);
    if (moved <= 0) return *done = 0, moved < 0 && errno == EAGAIN ? 0 : FAILED;
    it->moved += moved;
  }
  if (link->ended.held != link->ended.data) free(link->ended.held);
  link->ended = *it, link->first++;
  return *done = 1, *bytes = it->length, 0;
}

static int shut(Link *link) {
  assert(!link->registered);
  wait_for_kernels();
  close(link->socket);
  free(link);
  return 0;
}

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclNetPlugin_v, version)
void *TABLE(VERSION)[] = {
    "Test", start, count, describe, open_listener, dial, answer, enrol, enrol_dmabuf, withdraw, post_send, post_receive, flush, test,
    shut, shut, shut, NULL, NULL, NULL, finish, NULL,
};
