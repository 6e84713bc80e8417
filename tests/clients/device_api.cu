// Kernels on NCCL's device API, from NVIDIA's headers of any release since 2.28. One thread drives two ranks.
//
//     nvcc -std=c++17 -arch=native -I NCCL/include tests/clients/device_api.cu -L FOLDER -lnccl -o device_api
//     allfold run -- ./device_api

#include <cstdio>
#include <cstdlib>
#include <vector>

#include <nccl.h>
#include <nccl_device.h>

#define CHECK(claim) ((claim) ? void() : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #claim, ncclGetLastError(nullptr)), exit(1)))
#define OK(call) CHECK(int(call) == 0)

constexpr int RANKS = 2, BLOCKS = 4, THREADS = 64, COUNT = BLOCKS * THREADS, ROUNDS = 50;

// In each round a rank adds what its peer had, through the window, and then what the peer sends it.
__global__ void exchange(ncclDevComm comm, ncclLLA2AHandle lines, unsigned *values) {
  ncclCoopCta block;
  ncclWindow_t window = ncclFindWindow(block, comm, values);
  ncclLsaBarrierSession<ncclCoopCta> barrier(block, comm, ncclTeamTagLsa(), blockIdx.x);
  ncclLLA2ASession<ncclCoopCta> messages(block, comm, ncclTeamLsa(comm), lines, blockIdx.x, RANKS * THREADS);
  const int at = blockIdx.x * THREADS + threadIdx.x, peer = 1 - comm.rank;
  for (int round = 0; round < ROUNDS; round++) {
    barrier.sync(block, cuda::memory_order_acq_rel);
    void *part = round % 2 ? ncclGetLsaPointer(window, 0, peer) : ncclGetPeerPointer(window, 0, peer);
    const unsigned own = 3 * values[at] + static_cast<unsigned *>(part)[at];
    barrier.sync(block, cuda::memory_order_acq_rel);
    for (int rank = 0; rank < RANKS; rank++) messages.send(rank, comm.rank * THREADS + threadIdx.x, own);
    values[at] = messages.recv<unsigned>(comm.rank * THREADS + threadIdx.x) + 2 * messages.recv<unsigned>(peer * THREADS + threadIdx.x);
    messages.endEpoch(block);
  }
}

__global__ void wait_for_all(ncclDevComm comm) {
  ncclLsaBarrierSession<ncclCoopCta>(ncclCoopCta(), comm, ncclTeamTagLsa(), 0).sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

unsigned input(int rank, int at) { return 1000 * rank + at; }

unsigned expected(int rank, int at) {
  unsigned own = input(rank, at), other = input(1 - rank, at);
  for (int round = 0; round < ROUNDS; round++) {
    const unsigned first = 3 * own + other, second = 3 * other + own;
    own = first + 2 * second;
    other = second + 2 * first;
  }
  return own;
}

struct Rank {
  int device;
  ncclComm_t comm;
  cudaStream_t stream;
  unsigned *values;
  ncclWindow_t window;
  ncclDevComm on_device;
};

int main() {
  Rank ranks[RANKS];
  const auto each = [&](auto work) {
    for (int rank = 0; rank < RANKS; rank++) {
      OK(cudaSetDevice(ranks[rank].device));
      work(rank, ranks[rank]);
    }
  };
  const auto in_a_group = [&](auto work) {
    OK(ncclGroupStart());
    each(work);
    OK(ncclGroupEnd());
  };
  int devices;
  ncclUniqueId id;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  OK(cudaGetDeviceCount(&devices));
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < RANKS; rank++) ranks[rank].device = rank % devices;
  in_a_group([&](int rank, Rank &it) { OK(ncclCommInitRankConfig(&it.comm, RANKS, id, rank, &config)); });

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements requirements = {};
#endif
  ncclLLA2AHandle lines;
  ncclDevResourceRequirements resource;
  OK(ncclLLA2ACreateRequirement(BLOCKS, ncclLLA2ACalcSlots(RANKS * THREADS, sizeof(unsigned)), &lines, &resource));
  requirements.resourceRequirementsList = &resource;
  requirements.lsaBarrierCount = BLOCKS;

  std::vector<unsigned> values(COUNT);
  const size_t bytes = COUNT * sizeof(unsigned);
  each([&](int rank, Rank &it) {
    for (int at = 0; at < COUNT; at++) values[at] = input(rank, at);
    OK(cudaStreamCreateWithFlags(&it.stream, cudaStreamNonBlocking));
    OK(ncclMemAlloc(reinterpret_cast<void **>(&it.values), bytes));
    OK(cudaMemcpy(it.values, values.data(), bytes, cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
  });
  in_a_group([&](int, Rank &it) { OK(ncclDevCommCreate(it.comm, &requirements, &it.on_device)); });
  in_a_group([&](int, Rank &it) { OK(ncclCommWindowRegister(it.comm, it.values, bytes, &it.window, NCCL_WIN_COLL_SYMMETRIC)); });
  each([&](int, Rank &it) { exchange<<<BLOCKS, THREADS, 0, it.stream>>>(it.on_device, lines, it.values); });
  each([&](int rank, Rank &it) {
    OK(cudaStreamSynchronize(it.stream));
    OK(cudaMemcpy(values.data(), it.values, bytes, cudaMemcpyDeviceToHost));
    for (int at = 0; at < COUNT; at++) CHECK(values[at] == expected(rank, at));
  });
  printf("NCCL %d: barriers, windows and the LL all-to-all are right\n", NCCL_VERSION_CODE);

  // The barriers of older releases look at no abort flag.
  const bool waits = NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7);
  each([&](int rank, Rank &it) {
    if (waits && rank == 0) {
      wait_for_all<<<1, THREADS, 0, it.stream>>>(it.on_device);
      CHECK(cudaStreamQuery(it.stream) == cudaErrorNotReady);
    }
    OK(ncclCommAbort(it.comm));
    OK(cudaStreamSynchronize(it.stream));
  });
  if (waits) puts("an abort has ended a barrier");
}
