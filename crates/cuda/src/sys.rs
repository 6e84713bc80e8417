//! What allfold uses of the driver's interface. The test `exports::cuda_h_agrees` compiles this file too, with macros of its
//! own, and checks each declaration against cuda.h.

use std::ffi::{c_char, c_void};

/// An object of the driver: a context, stream, event, graph, node, module or function.
pub type Handle = usize;

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct IpcHandle(pub [[u8; 32]; 2]);

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub dimensions: [u32; 7],
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    /// With its padding, on a little-endian host.
    pub id: u64,
    /// A union, of which allfold sets only the start.
    pub value: [u64; 8],
}

/// A `CUDA_HOST_NODE_PARAMS`.
#[repr(C)]
pub struct HostNodeParameters {
    pub function: unsafe extern "C" fn(*mut c_void),
    pub data: *mut c_void,
}

/// A `CUmemLocation`.
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub device: i32,
}

/// A `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location: Location,
    pub windows_only: usize,
    pub compression: u8,
    pub serves_rdma: bool,
    pub unused: [u8; 6],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessDescription {
    pub location: Location,
    pub access: u32,
}

/// A `CUmulticastObjectProp`.
#[repr(C)]
pub struct MulticastProperties {
    pub devices: u32,
    pub bytes: usize,
    pub handle_kinds: u64,
    pub flags: u64,
}

constants! {
    CU_LIMIT_STACK_SIZE: u32 = 0;
    CU_LIMIT_PRINTF_FIFO_SIZE: u32 = 1;
    CU_LIMIT_MALLOC_HEAP_SIZE: u32 = 2;
    CUDA_ERROR_OUT_OF_MEMORY: u32 = 2;
    CUDA_ERROR_STUB_LIBRARY: u32 = 34;
    CUDA_ERROR_NO_DEVICE: u32 = 100;
    CUDA_ERROR_ALREADY_MAPPED: u32 = 208;
    CUDA_ERROR_NOT_READY: u32 = 600;
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    CUDA_ERROR_NOT_SUPPORTED: u32 = 801;
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: u32 = 901;

    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: u32 = 76;
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: u32 = 88;
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: u32 = 102;
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: u32 = 103;
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: u32 = 110;
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: u32 = 124;
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: u32 = 128;
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: u32 = 132;
    CU_DEVICE_ATTRIBUTE_MPS_ENABLED: u32 = 133;

    CU_POINTER_ATTRIBUTE_CONTEXT: u32 = 1;
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER: u32 = 3;
    CU_POINTER_ATTRIBUTE_BUFFER_ID: u32 = 7;
    CU_POINTER_ATTRIBUTE_IS_MANAGED: u32 = 8;
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: u32 = 9;
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: u32 = 10;
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: u32 = 11;
    CU_POINTER_ATTRIBUTE_RANGE_SIZE: u32 = 12;
    CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: u32 = 16;

    CU_EVENT_DISABLE_TIMING: u32 = 2;
    CU_EVENT_WAIT_EXTERNAL: u32 = 1;
    CU_FUNC_ATTRIBUTE_PTX_VERSION: u32 = 5;
    CU_GRAPH_USER_OBJECT_MOVE: u32 = 1;
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT: u64 = 12;
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN: u64 = 10;
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: u64 = 6;
    CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE: u64 = 1;
    CU_MEMHOSTREGISTER_DEVICEMAP: u32 = 2;
    CU_MEMORYTYPE_DEVICE: u64 = 2;
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE: u32 = 3;
    CU_MEM_ALLOCATION_TYPE_PINNED: u32 = 1;
    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: u32 = 1;
    CU_MEM_HANDLE_TYPE_FABRIC: u32 = 8;
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: u32 = 1;
    CU_MEM_LOCATION_TYPE_DEVICE: u32 = 1;
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: u32 = 1;
    CU_MULTICAST_GRANULARITY_MINIMUM: u32 = 0;
    CU_STREAM_ADD_CAPTURE_DEPENDENCIES: u32 = 0;
    CU_STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
    CU_STREAM_CAPTURE_STATUS_INVALIDATED: u32 = 2;
    CU_STREAM_NON_BLOCKING: u32 = 1;
    CU_STREAM_WAIT_VALUE_GEQ: u32 = 0;
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
}

calls! {
    cuInit(u32);
    cuGetErrorString(u32, *mut *const c_char);

    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceGetUuid_v2(*mut [u8; 16], i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);

    cuCtxCreate_v2(*mut Handle, u32, i32);
    cuCtxDestroy_v2(Handle);
    cuCtxSetLimit(u32, usize);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetDevice(*mut i32);
    cuCtxGetId(Handle, *mut u64);
    cuCtxEnablePeerAccess(Handle, u32);

    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut i32, u32, Handle);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemHostRegister_v2(*mut u8, usize, u32);
    cuMemGetHandleForAddressRange(*mut i32, u64, usize, u32, u64);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut u8, u32);
    cuPointerGetAttribute(*mut u64, u32, u64);
    cuPointerGetAttributes(u32, *const u32, *const *mut c_void, u64);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, u32);
    cuIpcCloseMemHandle(u64);
    cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, u32);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
    cuMemRetainAllocationHandle(*mut u64, u64);
    cuMemExportToShareableHandle(*mut i32, u64, u32, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, u32);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const AccessDescription, usize);

    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuStreamWaitValue32_v2(Handle, u64, u32, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);

    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuStreamBeginCapture_v2(Handle, u32);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v2(Handle, *mut u32, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuStreamUpdateCaptureDependencies(Handle, *const Handle, usize, u32);
    cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    cuGraphAddHostNode(*mut Handle, Handle, *const Handle, usize, *const HostNodeParameters);
    cuGraphAddDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphRemoveDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), u32, u32);
    cuGraphRetainUserObject(Handle, Handle, u32, u32);

    @since 12.1:
    cuMulticastGetGranularity(*mut usize, *const MulticastProperties, u32);
    cuMulticastCreate(*mut u64, *const MulticastProperties);
    cuMulticastAddDevice(u64, i32);
    cuMulticastBindAddr(u64, usize, u64, usize, u64);
    cuMulticastUnbind(u64, i32, usize, usize);
}
