// Preloaded, this makes the CUDA runtime report one H100. PyTorch then chooses the kernels that it
// would choose for that GPU, and autograd runs on fake CUDA tensors. No kernel is ever launched.
#include <cuda_runtime_api.h>

#include <cstring>

template <typename T>
static cudaError_t answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  cudaDeviceProp h100{};
  std::strcpy(h100.name, "NVIDIA H100 80GB HBM3");
  h100.major = 9;
  h100.multiProcessorCount = 132;
  h100.totalGlobalMem = 85029158912;
  h100.l2CacheSize = 52428800;
  h100.warpSize = 32;
  h100.maxThreadsPerBlock = 1024;
  h100.maxThreadsPerMultiProcessor = 2048;
  h100.regsPerMultiprocessor = 65536;
  h100.sharedMemPerBlock = 49152;
  h100.sharedMemPerBlockOptin = 232448;
  h100.sharedMemPerMultiprocessor = 233472;
  return answer(out, h100);
}

// With no context on the device, autograd neither switches to it nor waits for its streams.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 0);
}

}  // extern "C"

namespace c10::cuda {
bool hasPrimaryContext(signed char) { return false; }
}  // namespace c10::cuda
