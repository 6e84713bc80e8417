/* The host interface of NCCL 2.32, as allfold's libnccl.so.2 has it. allfold's compatibility page says how each call
 * behaves, and which decline. This header is allfold's own, under MIT or Apache-2.0. It needs no CUDA toolkit. */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
/* Programs count on getting the narrow floats from here. */
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
#define NCCL_VERSION(major, minor, patch) ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + 100 * (minor) + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* Declares a call, and its twin for profilers. */
#define NCCL_CALL_(name, ...) ncclResult_t nccl##name(__VA_ARGS__), pnccl##name(__VA_ARGS__)

/* ---- Results ---- */

typedef enum {
  ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError, ncclInvalidArgument, ncclInvalidUsage,
  ncclRemoteError, ncclInProgress, ncclTimeout, ncclNumResults
} ncclResult_t;

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

NCCL_CALL_(GetVersion, int *code);
const char *ncclGetErrorString(ncclResult_t), *pncclGetErrorString(ncclResult_t);
/* The cause of the latest failure, in words. The communicator may be null. */
const char *ncclGetLastError(ncclComm_t), *pncclGetLastError(ncclComm_t);
NCCL_CALL_(CommGetAsyncError, ncclComm_t, ncclResult_t *state);

/* ---- Options. Start each struct from its initializer. ---- */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

#define NCCL_HEAD_ size_t size; unsigned magic, version
#define NCCL_HEAD_OF_(type) sizeof(type), NCCL_API_MAGIC, NCCL_VERSION_CODE
#define NCCL_FOUR_UNSET_ INT_MIN, INT_MIN, INT_MIN, INT_MIN

/* docs/compatibility.md says which fields allfold acts on. */
typedef struct ncclConfig_v23100 {
  NCCL_HEAD_;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
  int splitShare, trafficClass;
  const char *commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs;
  int nChannelsPerNetPeer, nvlinkCentricSched, graphUsageMode, numRmaCtx;
  int maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig;
  int rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;
#define NCCL_CONFIG_INITIALIZER \
  {NCCL_HEAD_OF_(ncclConfig_t), NCCL_FOUR_UNSET_, NULL, INT_MIN, INT_MIN, NULL, \
   NCCL_FOUR_UNSET_, NCCL_FOUR_UNSET_, NCCL_FOUR_UNSET_, INT_MIN, INT_MIN, INT_MIN}

typedef struct ncclConfigExt {
  struct ncclConfigExt *next;
  struct { int vendorId, optionId; } key;
  union { int i; const char *s; void *raw; } val;
} ncclConfigExt_t;

/* For one collective. All ranks must give the same `maxCTAs` and `algSelection`. */
typedef struct ncclCollConfig_v23200 {
  NCCL_HEAD_;
  ncclConfigExt_t *ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char *algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;
#define NCCL_COLLCONFIG_INITIALIZER {NCCL_HEAD_OF_(ncclCollConfig_t), NULL, NCCL_FOUR_UNSET_, NULL, 1, INT_MIN, 0, NULL}

/* ---- Communicators ---- */

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct { char internal[NCCL_UNIQUE_ID_BYTES]; } ncclUniqueId;

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1

/* One process makes an id, and every rank joins with it on its current GPU, or on the host if there is none. */
NCCL_CALL_(GetUniqueId, ncclUniqueId *);
NCCL_CALL_(CommInitRank, ncclComm_t *, int ranks, ncclUniqueId, int rank);
NCCL_CALL_(CommInitRankConfig, ncclComm_t *, int ranks, ncclUniqueId, int rank, ncclConfig_t *);
NCCL_CALL_(CommInitRankScalable, ncclComm_t *, int ranks, int rank, int id_count, ncclUniqueId *ids, ncclConfig_t *);
NCCL_CALL_(CommInitAll, ncclComm_t *comms, int ranks, const int *devices);

NCCL_CALL_(CommSplit, ncclComm_t, int color, int key, ncclComm_t *child, ncclConfig_t *);
NCCL_CALL_(CommShrink, ncclComm_t, int *left_out, int count, ncclComm_t *child, ncclConfig_t *, int flags);
NCCL_CALL_(CommGetUniqueId, ncclComm_t, ncclUniqueId *);
NCCL_CALL_(CommGrow, ncclComm_t, int ranks, const ncclUniqueId *, int rank, ncclComm_t *child, ncclConfig_t *);

NCCL_CALL_(CommSuspend, ncclComm_t, int flags);
NCCL_CALL_(CommResume, ncclComm_t);
NCCL_CALL_(CommRevoke, ncclComm_t, int flags);
NCCL_CALL_(CommFinalize, ncclComm_t);
NCCL_CALL_(CommDestroy, ncclComm_t);
NCCL_CALL_(CommAbort, ncclComm_t);

NCCL_CALL_(CommCount, ncclComm_t, int *ranks);
NCCL_CALL_(CommUserRank, ncclComm_t, int *rank);
NCCL_CALL_(CommCuDevice, ncclComm_t, int *device);

/* ---- Memory ---- */

typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

typedef enum { ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal } ncclCommMemStat_t;

NCCL_CALL_(MemAlloc, void **buffer, size_t bytes);
NCCL_CALL_(MemFree, void *buffer);
NCCL_CALL_(CommMemStats, ncclComm_t, ncclCommMemStat_t, uint64_t *value);
NCCL_CALL_(CommRegister, ncclComm_t, void *buffer, size_t bytes, void **registration);
NCCL_CALL_(CommDeregister, ncclComm_t, void *registration);
NCCL_CALL_(CommWindowRegister, ncclComm_t, void *buffer, size_t bytes, ncclWindow_t *, int flags);
NCCL_CALL_(CommWindowDeregister, ncclComm_t, ncclWindow_t);
NCCL_CALL_(WinGetUserPtr, ncclComm_t, ncclWindow_t, void **buffer);

/* ---- Types and operators ---- */

typedef enum {
  ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
  ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes,
  ncclChar = ncclInt8, ncclInt = ncclInt32, ncclHalf = ncclFloat16, ncclFloat = ncclFloat32, ncclDouble = ncclFloat64,
  /* allfold's own. */
  allfoldInt16 = 64, allfoldUint16
} ncclDataType_t;

typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;
typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

/* A sum to which each rank gives its input times its own scalar. */
NCCL_CALL_(RedOpCreatePreMulSum, ncclRedOp_t *, void *scalar, ncclDataType_t, ncclScalarResidence_t, ncclComm_t);
NCCL_CALL_(RedOpDestroy, ncclRedOp_t, ncclComm_t);

/* ---- Communication. Where a buffer has a part for each rank, `count` is the elements of one part. ---- */

/* Declares a collective from `from` to `to`, and its form with a config. */
#define NCCL_COLLECTIVE_(name, ...)                                                          \
  NCCL_CALL_(name, const void *from, void *to, size_t count, __VA_ARGS__, ncclComm_t, cudaStream_t); \
  NCCL_CALL_(name##Config, const void *from, void *to, size_t count, __VA_ARGS__, ncclComm_t, cudaStream_t, const ncclCollConfig_t *)

NCCL_COLLECTIVE_(AllReduce, ncclDataType_t, ncclRedOp_t);
NCCL_COLLECTIVE_(Reduce, ncclDataType_t, ncclRedOp_t, int root);
NCCL_COLLECTIVE_(ReduceScatter, ncclDataType_t, ncclRedOp_t);
NCCL_COLLECTIVE_(Broadcast, ncclDataType_t, int root);
NCCL_COLLECTIVE_(AllGather, ncclDataType_t);
NCCL_COLLECTIVE_(AlltoAll, ncclDataType_t);
NCCL_COLLECTIVE_(Gather, ncclDataType_t, int root);
NCCL_COLLECTIVE_(Scatter, ncclDataType_t, int root);
NCCL_CALL_(Bcast, void *data, size_t count, ncclDataType_t, int root, ncclComm_t, cudaStream_t);
NCCL_CALL_(Send, const void *from, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
NCCL_CALL_(Recv, void *to, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);

/* A thread's calls between these two start together. Groups nest. */
NCCL_CALL_(GroupStart, void);
NCCL_CALL_(GroupEnd, void);

/* Ends a group without running it, and predicts its time in microseconds. */
typedef struct ncclSimInfo_v22200 { NCCL_HEAD_; float estimatedTime; } ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}
NCCL_CALL_(GroupSimulateEnd, ncclSimInfo_t *);

/* ---- One-sided calls, within one host or NVLink domain. An offset is in bytes, and `flags` is 0. ---- */

typedef struct { int opCnt, peer, sigIdx, ctx; } ncclWaitSignalDesc_t;
NCCL_CALL_(PutSignal, const void *from, size_t count, ncclDataType_t, int peer, ncclWindow_t, size_t offset, int signal,
           int context, unsigned flags, ncclComm_t, cudaStream_t);
NCCL_CALL_(Signal, int peer, int signal, int context, unsigned flags, ncclComm_t, cudaStream_t);
NCCL_CALL_(WaitSignal, int count, ncclWaitSignalDesc_t *, ncclComm_t, cudaStream_t);

/* ---- Encryption between hosts. ---- */

typedef enum { NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK } ncclEncryptionMode_t;
typedef struct ncclEncryptionConfig_v23200 { NCCL_HEAD_; int mode; const char *psk; } ncclEncryptionConfig_t;
#define NCCL_ENCRYPTION_CONFIG_INITIALIZER {NCCL_HEAD_OF_(ncclEncryptionConfig_t), NCCL_ENCRYPTION_MODE_NONE, NULL}
NCCL_CALL_(SetEncryption, const ncclEncryptionConfig_t *);

/* ---- Settings, by their variables' names. A result lasts until the thread repeats the call. ---- */

typedef struct ncclParamHandle *ncclParamHandle_t;
#define NCCL_PARAM_OF_(bits) \
  NCCL_CALL_(ParamGetI##bits, ncclParamHandle_t, int##bits##_t *); NCCL_CALL_(ParamGetU##bits, ncclParamHandle_t, uint##bits##_t *)

NCCL_CALL_(ParamBind, ncclParamHandle_t *, const char *name);
NCCL_PARAM_OF_(8);
NCCL_PARAM_OF_(16);
NCCL_PARAM_OF_(32);
NCCL_PARAM_OF_(64);
NCCL_CALL_(ParamGetStr, ncclParamHandle_t, const char **text);
NCCL_CALL_(ParamGet, ncclParamHandle_t, void *bytes, int room, int *length);
NCCL_CALL_(ParamGetParameter, const char *name, const char **text, int *length);
NCCL_CALL_(ParamGetAllParameterKeys, const char ***names, int *count);
void ncclParamDumpAll(void), pncclParamDumpAll(void);

#ifdef __cplusplus
}
#endif

#endif
