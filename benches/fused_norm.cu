// Times allfoldAllReduceRmsNorm beside ncclAllReduce and a norm kernel, and checks that they agree. docs/benchmarking.md has the method.

#include <cuda_bf16.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include <cuda_runtime.h>

#include <allfold.h>

#define CHECK(claim) ((claim) ? void() : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #claim, ncclGetLastError(nullptr)), exit(1)))
#define OK(call) CHECK(int(call) == 0)

// A token of the decode workload, in tests/clients/workloads.py.
constexpr int CALLS = 48, ROWS = 8, WIDTH = 2048, THREADS = WIDTH / 8;
constexpr float EPSILON = 1e-6f;
constexpr int ROUNDS = 11, LAUNCHES = 50;

struct alignas(16) Eight {
  __nv_bfloat16 at[8];
};
using Rows = std::vector<__nv_bfloat16>;

// A block for each row, and a vector for each thread.
__global__ void add_and_normalise(Eight *data, Eight *residual, const Eight *weight) {
  __shared__ float of_warps[THREADS / 32];
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const int at = blockIdx.x * THREADS + threadIdx.x;
  Eight state = residual[at], sum = data[at];
  const Eight factors = weight[threadIdx.x];
  float squares = 0;
  for (int i = 0; i < 8; i++) {
    state.at[i] = float(state.at[i]) + float(sum.at[i]);
    squares += float(state.at[i]) * float(state.at[i]);
  }
  residual[at] = state;
  for (int distance = 1; distance < 32; distance *= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (float part : of_warps) squares += part;
  for (int i = 0; i < 8; i++) sum.at[i] = float(state.at[i]) * rsqrtf(squares / WIDTH + EPSILON) * float(factors.at[i]);
  data[at] = sum;
}

Eight *random_rows(int seed) {
  std::mt19937 random(seed);
  Rows values(ROWS * WIDTH);
  for (auto &value : values) value = std::normal_distribution<float>()(random);
  Eight *memory;
  OK(cudaMalloc(&memory, 2 * values.size()));
  OK(cudaMemcpy(memory, values.data(), 2 * values.size(), cudaMemcpyHostToDevice));
  return memory;
}

std::vector<short> bits_of(const Eight *memory) {
  std::vector<short> bits(ROWS * WIDTH);
  OK(cudaMemcpy(bits.data(), memory, 2 * bits.size(), cudaMemcpyDeviceToHost));
  return bits;
}

enum Kind { FUSED, APART, APART_WITH_EARLY_START, SUM_ALONE, KINDS };

struct Way {
  Eight *output, *residual;
  cudaGraphExec_t graph;
  std::vector<float> microseconds;
};

void run_rank(ncclUniqueId id, int rank, int ranks) {
  int devices;
  ncclComm_t comm;
  cudaStream_t stream;
  cudaEvent_t start, end;
  OK(cudaGetDeviceCount(&devices));
  OK(cudaSetDevice(rank % devices));
  OK(cudaStreamCreate(&stream));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&end));
  OK(ncclCommInitRank(&comm, ranks, id, rank));
  const Eight *input = random_rows(rank), *weight = random_rows(-1);
  Way ways[KINDS];
  for (int kind = 0; kind < KINDS; kind++) {
    Way &it = ways[kind] = {random_rows(-2), random_rows(-2)};
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = kind == APART_WITH_EARLY_START;
    const cudaLaunchConfig_t launch{ROWS, THREADS, 0, stream, &early, 1};
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    for (int call = 0; call < CALLS; call++) {
      if (kind == FUSED) {
        OK(allfoldAllReduceRmsNorm(input, it.output, it.residual, weight, ROWS, WIDTH, EPSILON, ncclBfloat16, comm, stream));
      } else {
        OK(ncclAllReduce(input, it.output, ROWS * WIDTH, ncclBfloat16, ncclSum, comm, stream));
        if (kind != SUM_ALONE) OK(cudaLaunchKernelEx(&launch, add_and_normalise, it.output, it.residual, weight));
      }
    }
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&it.graph, graph));
  }
  for (int round = 0; round < ROUNDS; round++) {
    for (Way &it : ways) {
      OK(cudaGraphLaunch(it.graph, stream));
      OK(cudaEventRecord(start, stream));
      for (int launch = 0; launch < LAUNCHES; launch++) OK(cudaGraphLaunch(it.graph, stream));
      OK(cudaEventRecord(end, stream));
      OK(cudaStreamSynchronize(stream));
      float milliseconds;
      OK(cudaEventElapsedTime(&milliseconds, start, end));
      it.microseconds.push_back(1000 * milliseconds / (LAUNCHES * CALLS));
    }
  }
  float medians[KINDS];
  for (int kind = 0; kind < KINDS; kind++) {
    Way &it = ways[kind];
    std::sort(it.microseconds.begin(), it.microseconds.end());
    medians[kind] = it.microseconds[ROUNDS / 2];
    if (kind == SUM_ALONE) continue;
    const auto fused = bits_of(ways[FUSED].output), own = bits_of(it.output);
    CHECK(bits_of(it.residual) == bits_of(ways[FUSED].residual));
    CHECK(std::equal(own.begin(), own.end(), fused.begin(), [](short a, short b) { return abs(a - b) <= 1; }));
  }
  const auto [fused, apart, early, sum] = medians;
  if (rank == 0) {
    printf("%d ranks: fused %.2f µs, apart %.2f (%.2f), with an early start %.2f (%.2f), the sum alone %.2f\n", ranks, fused, apart,
           apart / fused, early, early / fused, sum);
  }
  OK(ncclCommDestroy(comm));
}

int main(int count, char **arguments) {
  const int ranks = count == 2 ? atoi(arguments[1]) : 0;
  if (ranks < 1 || ranks > 64) return fputs("give the number of ranks, from 1 to 64\n", stderr), 2;
  // Neither CUDA nor allfold may have started before a fork.
  int ends[2], rank = 0;
  OK(pipe(ends));
  for (int next = 1; next < ranks && rank == 0; next++) rank = fork() == 0 ? next : 0;
  ncclUniqueId id;
  if (rank == 0) OK(ncclGetUniqueId(&id));
  for (int peer = 1; peer < ranks && rank == 0; peer++) CHECK(write(ends[1], &id, sizeof id) == sizeof id);
  close(ends[1]);
  if (rank != 0) CHECK(read(ends[0], &id, sizeof id) == sizeof id);
  run_rank(id, rank, ranks);
  for (int status; wait(&status) > 0;) CHECK(status == 0);
}
