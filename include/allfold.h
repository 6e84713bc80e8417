/* What allfold adds to NCCL's interface. Its collectives, puts and gets may be grouped and captured as NCCL's are.
 *
 * An array has a number of elements for each rank. With null offsets, the parts follow each other. */

#ifndef ALLFOLD_H_
#define ALLFOLD_H_

#include <stdint.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Rank r gets the reduction of the inputs of ranks 0 to r. */
ncclResult_t allfoldScan(const void *from, void *to, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t);

/* Rank r gets that of the ranks before it. Rank 0's output is not used. */
ncclResult_t allfoldExclusiveScan(const void *from, void *to, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                                  cudaStream_t);

/* Rank r gets the reduction of part r of all inputs. The parts follow each other, and the buffers lie apart. */
ncclResult_t allfoldReduceScatterV(const void *from, void *to, const size_t *counts, ncclDataType_t, ncclRedOp_t,
                                   ncclComm_t, cudaStream_t);

/* Sums rows of float32, float16 or bfloat16 over all ranks, and adds that to the residual. The output is each row of the new
 * residual, over the root of its mean square plus epsilon, times the weight, which has one row. "from" may be "to". A row's bits
 * do not depend on the number of rows, or on its place among them. */
ncclResult_t allfoldAllReduceRmsNorm(const void *from, void *to, void *residual, const void *weight, size_t rows, size_t width,
                                     float epsilon, ncclDataType_t, ncclComm_t, cudaStream_t);

/* These two copy to and from the peer's part of a window, at an offset in bytes. They need no call by the peer, and
 * end before a later ncclSignal is sent. */
ncclResult_t allfoldPut(const void *from, size_t count, ncclDataType_t, int peer, ncclWindow_t, size_t offset, ncclComm_t,
                        cudaStream_t);
ncclResult_t allfoldGet(void *to, size_t count, ncclDataType_t, int peer, ncclWindow_t, size_t offset, ncclComm_t,
                        cudaStream_t);

/* The rest are made of sends and receives, and keep their order with the ranks' own. */

ncclResult_t allfoldAllGatherV(const void *from, void *to, const size_t *counts, const size_t *offsets, ncclDataType_t,
                               ncclComm_t, cudaStream_t);

ncclResult_t allfoldAlltoAllV(const void *from, const size_t *sent, const size_t *from_offsets, void *to,
                              const size_t *received, const size_t *to_offsets, ncclDataType_t, ncclComm_t, cudaStream_t);

/* In these two, only the root's arrays are read. */
ncclResult_t allfoldGatherV(const void *from, size_t count, void *to, const size_t *counts, const size_t *offsets,
                            ncclDataType_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t allfoldScatterV(const void *from, const size_t *counts, const size_t *offsets, void *to, size_t count,
                             ncclDataType_t, int root, ncclComm_t, cudaStream_t);

/* It ends once every rank has started it. */
ncclResult_t allfoldBarrier(ncclComm_t, cudaStream_t);

/* Tagged messages, if all ranks are CPU ranks. They start at once, go on in the background, and keep no order with other
 * calls. Those between two ranks with one tag are matched in order. A message may be shorter than its receive. */

#define ALLFOLD_ANY_RANK (-1)
typedef uint64_t allfoldRequest_t;
typedef struct { int hasEnded, peer; size_t bytes; } allfoldStatus_t;

ncclResult_t allfoldSendTagged(const void *from, size_t bytes, int peer, uint64_t tag, ncclComm_t, allfoldRequest_t *);
ncclResult_t allfoldRecvTagged(void *to, size_t bytes, int peer, uint64_t tag, ncclComm_t, allfoldRequest_t *);

/* Waits at most so many seconds, which may be 0 or infinity. */
ncclResult_t allfoldRequestWait(allfoldRequest_t, double seconds, ncclComm_t, allfoldStatus_t *);

/* Every request needs this. If it has not ended, a send goes on from a copy until the communicator ends, and a receive is
 * withdrawn. */
ncclResult_t allfoldRequestFree(allfoldRequest_t, ncclComm_t);

/* Starting, waiting and failing. */

#define ALLFOLD_CPU (-1)

/* What torchrun, mpirun or srun has told this process. The ranks of a host get its GPUs in turn, or else ALLFOLD_CPU. */
ncclResult_t allfoldGetLaunch(ncclUniqueId *, int *rank, int *nranks, int *device);

/* As ncclCommInitRank, on that GPU or on ALLFOLD_CPU. Unless `seconds` is 0 or ALLFOLD_TIMEOUT is set, a wait of that length
 * for a late rank is an error. */
ncclResult_t allfoldCommInitRank(ncclComm_t *, int nranks, ncclUniqueId, int rank, int device, double seconds);
ncclResult_t allfoldCommSetTimeout(ncclComm_t, double seconds);

/* Waits at most so long for the rank's calls to have run. After a fault it gives the error, and releases the stream. */
ncclResult_t allfoldCommWait(ncclComm_t, double seconds, int *isIdle);

/* The ranks that have died or left, and each rank's number before all shrinks and splits. Both need room for every rank. */
ncclResult_t allfoldCommLostRanks(ncclComm_t, int *ranks, int *count);
ncclResult_t allfoldCommOriginalRanks(ncclComm_t, int *ranks);

typedef enum {
  allfoldCauseOther, allfoldCauseArgument, allfoldCauseUsage, allfoldCauseCuda, allfoldCauseSystem, allfoldCausePeer,
  allfoldCauseMismatch, allfoldCauseTimeout, allfoldCauseAborted, allfoldCauseRevoked
} allfoldCause_t;
typedef struct { allfoldCause_t cause; int count; const int *ranks; const char *text; } allfoldFailure_t;

/* Tells of the calling thread's last call that has failed, with the ranks that it blames. The pointers last until it asks again. */
ncclResult_t allfoldGetFailure(allfoldFailure_t *);

/* A thread that waits in an init, in a CPU rank's call or for a request calls `check` about 20 times a second. If that gives
 * anything but 0, the wait fails, and unless it is for a request the communicator does too. Of allfold's functions,
 * `check` may call only those that abort, destroy or free. */
ncclResult_t allfoldSetInterruptCheck(int (*check)(void));

#ifdef __cplusplus
}
#endif

#endif
