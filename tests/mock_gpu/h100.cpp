// Preloaded, this is the CUDA runtime and cuBLAS of one H100 that computes nothing.
//
// Tensors are real CUDA tensors, so PyTorch checks their devices, chooses its kernels and runs its
// caching allocator as on that GPU. Launches and waits are counted. Device memory is address space
// that the host may not touch. It reads as zeros, except that a small copy to it can be read back
// until the next launch.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

constexpr size_t kMemory = 85029158912;
constexpr size_t kSmallCopy = 65536;  // The driver stages this much pageable memory without a wait.

struct Allocation {
  size_t size;
  cudaMemoryType type;
};

std::recursive_mutex mutex;  // Autograd runs the backward pass in a thread of its own.
using Lock = std::lock_guard<std::recursive_mutex>;
// These are never destroyed, as PyTorch frees memory while the process exits.
auto& allocations = *new std::map<const char*, Allocation>;
auto& small_copies = *new std::map<const void*, std::string>;
size_t allocated = 0;
long launches = 0, waits = 0;
bool busy = false;
std::atomic<size_t> handles{16};  // The first few numbers name the default streams.

template <typename T>
cudaError_t answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

template <typename T>
cudaError_t new_handle(T** out) {
  return answer(out, reinterpret_cast<T*>(handles++));
}

cudaError_t launch() {
  Lock lock(mutex);
  ++launches;
  busy = true;
  small_copies.clear();
  return cudaSuccess;
}

// Waits with no work between them are one.
cudaError_t wait_for_device() {
  Lock lock(mutex);
  waits += busy;
  busy = false;
  return cudaSuccess;
}

cudaMemoryType type_of(const void* pointer) {
  Lock lock(mutex);
  auto address = static_cast<const char*>(pointer);
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return cudaMemoryTypeUnregistered;
  auto& [start, allocation] = *std::prev(next);
  return address < start + allocation.size ? allocation.type : cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void** out, size_t size, cudaMemoryType type) {
  Lock lock(mutex);
  bool on_device = type == cudaMemoryTypeDevice;
  if (on_device && allocated + size > kMemory) return cudaErrorMemoryAllocation;
  if (!size) return answer<void*>(out, nullptr);
  int access = on_device ? PROT_NONE : PROT_READ | PROT_WRITE;
  void* start = mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  allocations[static_cast<char*>(start)] = {size, type};
  allocated += on_device ? size : 0;
  return answer(out, start);
}

cudaError_t release(void* pointer) {
  Lock lock(mutex);
  auto found = allocations.find(static_cast<char*>(pointer));
  if (found == allocations.end()) return pointer ? cudaErrorInvalidValue : cudaSuccess;
  auto [size, type] = found->second;
  allocated -= type == cudaMemoryTypeDevice ? size : 0;
  munmap(pointer, size);
  allocations.erase(found);
  return wait_for_device();
}

cudaError_t copy(void* to, const void* from, size_t size) {
  Lock lock(mutex);
  auto source = type_of(from), target = type_of(to);
  if (source == cudaMemoryTypeDevice && target == cudaMemoryTypeDevice) return launch();
  if (source == cudaMemoryTypeDevice) {
    busy = true;
    std::memset(to, 0, size);
    if (auto found = small_copies.find(from); found != small_copies.end())
      found->second.copy(static_cast<char*>(to), size);
    return target == cudaMemoryTypeHost ? cudaSuccess : wait_for_device();
  }
  if (target != cudaMemoryTypeDevice) {
    std::memcpy(to, from, size);
    return cudaSuccess;
  }
  busy = true;
  small_copies[to].assign(static_cast<const char*>(from), size <= kSmallCopy ? size : 0);
  return source == cudaMemoryTypeHost || size <= kSmallCopy ? cudaSuccess : wait_for_device();
}

}  // namespace

// For functions that the header does not declare, and whose arguments do not matter.
#define SUCCEEDS(name) \
  int name() { return 0; }
#define LAUNCHES(name) \
  int name() { return launch(); }
#define CREATES(name) \
  int name(void** out) { return new_handle(out); }

extern "C" {

// For libraries.py.
long mock_launches() { return launches; }
long mock_waits() { return waits; }
LAUNCHES(mock_launch)

// The device.
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  cudaDeviceProp h100{};
  std::strcpy(h100.name, "NVIDIA H100 80GB HBM3");
  h100.major = 9;
  h100.multiProcessorCount = 132;
  h100.totalGlobalMem = kMemory;
  h100.l2CacheSize = 52428800;
  h100.memoryBusWidth = 5120;
  h100.warpSize = 32;
  h100.maxThreadsPerBlock = h100.maxThreadsDim[0] = h100.maxThreadsDim[1] = 1024;
  h100.maxThreadsDim[2] = 64;
  h100.maxGridSize[0] = 2147483647;
  h100.maxGridSize[1] = h100.maxGridSize[2] = 65535;
  h100.maxBlocksPerMultiProcessor = 32;
  h100.maxThreadsPerMultiProcessor = 2048;
  h100.regsPerBlock = h100.regsPerMultiprocessor = 65536;
  h100.sharedMemPerBlock = 49152;
  h100.sharedMemPerBlockOptin = 232448;
  h100.sharedMemPerMultiprocessor = 233472;
  return answer(out, h100);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, 9);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, 0);
    case cudaDevAttrMultiProcessorCount: return answer(value, 132);
    case cudaDevAttrClockRate: return answer(value, 1980000);
    case cudaDevAttrMemoryClockRate: return answer(value, 2619000);
    case cudaDevAttrMaxGridDimX: return answer(value, 2147483647);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, 49152);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, 232448);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, 233472);
    default: return answer(value, 1);
  }
}

// Memory.
cudaError_t cudaMalloc(void** out, size_t size) {
  return allocate(out, size, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) {
  return allocate(out, size, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return launch(); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  Lock lock(mutex);
  allocations[static_cast<char*>(pointer)] = {size, cudaMemoryTypeHost};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock(mutex);
  allocations.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemory;
  return answer(free, kMemory - allocated);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  *out = {};
  return answer(&out->type, type_of(pointer));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return copy(to, from, size);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  copy(to, from, size);
  return wait_for_device();
}

// Streams and events. All work is done as soon as it is asked for.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return new_handle(out);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return new_handle(out); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return answer(ms, 1.0f); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

// Kernels.
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
CREATES(__cudaGetKernel)
LAUNCHES(__cudaLaunchKernel)
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launch(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->ptxVersion = out->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}

// The driver, through which PyTorch launches the kernels that it compiles with NVRTC.
CREATES(cuCtxGetCurrent)
CREATES(cuModuleLoadData)
CREATES(cuModuleGetFunction)
LAUNCHES(cuLaunchKernel)
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

// cuBLAS and cuBLASLt.
CREATES(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return answer(found, 1);
}

}  // extern "C"
