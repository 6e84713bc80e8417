// Stands in for libcuda.so.1 and libnvidia-ml.so.1, so that an unchanged allfold runs on the slow-link bed.
//
// Each process takes the one real GPU for GPU number RANK of eight H100 on NVSwitches, and gets the bed's kernels. All other calls
// go to the real driver, which this library is linked to as libcuda-real.so.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef uint64_t u64;
enum { GPUS = 8, NVLINKS = 18 };

// Every argument of these calls is an integer or a pointer.
#define REAL(call, ...) ((int (*)())dlsym(dlopen("libcuda-real.so", RTLD_NOW), #call))(__VA_ARGS__)
#define MUST(call, ...) must(#call, REAL(call, __VA_ARGS__))

static void must(const char* call, int code) {
  if (code != 0) fprintf(stderr, "slow link: %s has failed with %d\n", call, code), exit(1);
}

static unsigned number(const char* variable) { return getenv(variable) ? atoi(getenv(variable)) : 0; }

// The machine. NVML's handle of a GPU is its number plus one, and so is the last byte of its UUID.

int cuDeviceGetUuid_v2(char* uuid) { return memset(uuid, 0, 16), uuid[15] = number("RANK") + 1, 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = GPUS, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, u64* gpu) { return *gpu = index + 1, 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, u64* gpu) { return *gpu = uuid[strlen(uuid) - 1] - '0', 0; }
int nvmlDeviceGetUUID(u64 gpu, char* text) { return sprintf(text, "GPU-00000000-0000-0000-0000-%012lx", gpu), 0; }
int nvmlDeviceGetCudaComputeCapability(u64, int* major, int* minor) { return *major = 9, *minor = 0, 0; }
int nvmlDeviceGetPciInfo_v3(u64 gpu, char* info) { return memset(info, 0, 68), sprintf(info + 36, "0000EEEE:%02lX:00.0", gpu), 0; }
int nvmlDeviceGetNvLinkState(u64, unsigned link, unsigned* is_active) { return *is_active = link < NVLINKS, 0; }
int nvmlDeviceGetP2PStatus(u64, u64, unsigned, unsigned* status) { return *status = 0, 0; }

// The kernels. Those of a unit that the bed lacks stay as they are.

int cuModuleGetFunction(void** function, void* module, const char* name) {
  static const char* const UNITS[] = {"multicast", "f32", "bytes"};
  static void* modules[3];
  int unit = 0;
  while (unit < 3 && !strstr(name, UNITS[unit])) unit++;
  if (unit == 3 || strstr(name, "norm")) return REAL(cuModuleGetFunction, function, module, name);
  if (!modules[unit]) {
    const unsigned bed[] = {number("SLOW_LINK_NANOSECONDS"), number("SLOW_LINK_REMOTE_SLOTS"), number("WORLD_SIZE")};
    char path[4096];
    u64 address, bytes;
    snprintf(path, sizeof path, "%s/%s.cubin", getenv("SLOW_LINK_KERNELS"), UNITS[unit]);
    MUST(cuModuleLoad, &modules[unit], path);
    MUST(cuModuleGetGlobal_v2, &address, &bytes, modules[unit], "bed");
    MUST(cuMemcpyHtoD_v2, address, bed, sizeof bed);
  }
  return REAL(cuModuleGetFunction, function, modules[unit], name);
}

// Multicast. An object is an allocation for each rank, and its descriptor is a socket in which theirs wait.
// To bind memory replaces it with the rank's allocation, so it loses its contents and its peers' mappings.

typedef struct {
  u64 parts[GPUS];
} Object;

static Object objects[16];
static size_t objects_made;

static Object* object_of(u64 handle) { return handle - (u64)objects < sizeof objects ? (Object*)handle : NULL; }
static Object* new_object(void) { return &objects[objects_made++ % 16]; }

static void map(u64 address, u64 bytes, u64 part) {
  const int read_and_write_on_gpu_0[] = {1, 0, 3};
  REAL(cuMemUnmap, address, bytes);
  MUST(cuMemMap, address, bytes, 0ul, part, 0ul);
  MUST(cuMemSetAccess, address, bytes, read_and_write_on_gpu_0, 1ul);
}

// Sends a descriptor for each rank, or takes copies of them. Says whether that has worked.
static int pass(int socket, int* descriptors, int sends) {
  const size_t bytes = number("WORLD_SIZE") * sizeof(int);
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(GPUS * sizeof(int))] = {0};
  struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = CMSG_SPACE(bytes)};
  struct cmsghdr* header = CMSG_FIRSTHDR(&message);
  *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(header), descriptors, bytes);
  if ((sends ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, MSG_PEEK)) != 1) return 0;
  return memcpy(descriptors, CMSG_DATA(header), bytes), 1;
}

int cuDeviceGetAttribute(int* value, unsigned attribute, int device) {
  enum { MULTICAST_SUPPORTED = 132 };
  return attribute == MULTICAST_SUPPORTED ? (*value = 1, 0) : REAL(cuDeviceGetAttribute, value, attribute, device);
}

int cuMulticastGetGranularity(u64* granule) { return *granule = 2 << 20, 0; }
int cuMulticastAddDevice(void) { return 0; }
int cuMulticastUnbind(void) { return 0; }
int cuMemRelease(u64 handle) { return object_of(handle) ? 0 : REAL(cuMemRelease, handle); }

int cuMulticastCreate(Object** object, const u64* ranks_and_bytes) {
  const int pinned_with_descriptor_on_gpu_0[8] = {1, 1, 1, 0};
  *object = new_object();
  for (unsigned rank = 0; rank < number("WORLD_SIZE"); rank++) {
    MUST(cuMemCreate, &(*object)->parts[rank], ranks_and_bytes[1], pinned_with_descriptor_on_gpu_0, 0ul);
  }
  return 0;
}

int cuMemExportToShareableHandle(int* descriptor, u64 handle, unsigned kind, u64 flags) {
  if (!object_of(handle)) return REAL(cuMemExportToShareableHandle, descriptor, handle, kind, flags);
  int descriptors[GPUS], ends[2];
  for (unsigned rank = 0; rank < number("WORLD_SIZE"); rank++) {
    MUST(cuMemExportToShareableHandle, &descriptors[rank], object_of(handle)->parts[rank], kind, flags);
  }
  must("socketpair", socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
  must("sendmsg", !pass(ends[0], descriptors, 1));
  return *descriptor = ends[1], 0;
}

int cuMemImportFromShareableHandle(u64* handle, u64 descriptor, unsigned kind) {
  int descriptors[GPUS] = {0};
  if (!pass(descriptor, descriptors, 0)) return REAL(cuMemImportFromShareableHandle, handle, descriptor, kind);
  *handle = (u64)new_object();
  for (unsigned rank = 0; rank < number("WORLD_SIZE"); rank++) {
    MUST(cuMemImportFromShareableHandle, &object_of(*handle)->parts[rank], (u64)descriptors[rank], kind);
  }
  return 0;
}

int cuMulticastBindAddr(Object* object, u64, u64 address, u64 bytes) {
  map(address, bytes, object->parts[number("RANK")]);
  return 0;
}

// allfold leaves 4 GiB of addresses to an object.
int cuMemMap(u64 address, u64 bytes, u64 offset, u64 handle, u64 flags) {
  if (!object_of(handle)) return REAL(cuMemMap, address, bytes, offset, handle, flags);
  for (u64 rank = 0; rank < number("WORLD_SIZE"); rank++) map(address + (rank << 29), bytes, object_of(handle)->parts[rank]);
  return 0;
}
