// The driver's calls for devices, contexts, memory and modules.
#include "mock.h"

#include <elf.h>
#include <sys/mman.h>

enum { MOST_CARDS = 16, PAGE = 2 << 20 };

// Each card has only its primary context.
static struct CUctx_st {
  CUresult error;
} contexts[MOST_CARDS], no_context;
static __thread CUcontext current, pushed_aside;

int current_card(void) { return current ? current - contexts : -1; }
CUresult* lasting_error(void) { return &(current ? current : &no_context)->error; }

static long number_for(const char* method, long argument) {
  Reply reply;
  request(&reply, argument < 0 ? "%s" : "%s %ld", method, argument);
  return reply.first;
}

CUresult cuDriverGetVersion(int* version) { GIVE(version, number_for("version", -1)); }
CUresult cuDeviceGetCount(int* count) { GIVE(count, number_for("count", -1)); }
CUresult cuDeviceGet(CUdevice* card, int number) { GIVE(card, number); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice card, CUdevice peer) { GIVE(can, 0); }
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice card) { GIVE(id, (CUuuid){{1 + card}}); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
  GIVE(value, number_for("attribute", attribute));
}

CUresult cuDeviceGetName(char* name, int size, CUdevice card) {
  Reply reply;
  request(&reply, "name");
  snprintf(name, size, "%s", reply.text);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice card) {
  snprintf(id, size, "ffff:%02x:00.0", card);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  Reply reply;
  request(&reply, "explain %d", status);
  GIVE(name, strdup(reply.text));
}

CUresult cuGetErrorString(CUresult status, const char** text) { GIVE(text, "says the mock"); }

// Contexts.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  GIVE(context, contexts + card);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* is_active) {
  *flags = 0;
  GIVE(is_active, 0);
}

CUresult cuCtxGetCurrent(CUcontext* context) { GIVE(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { GIVE(&current, context); }
CUresult cuCtxSynchronize(void) { return *lasting_error(); }

CUresult cuCtxPushCurrent(CUcontext context) {
  pushed_aside = current;
  GIVE(&current, context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context) *context = current;
  GIVE(&current, pushed_aside);
}

CUresult cuCtxGetDevice(CUdevice* card) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  GIVE(card, current_card());
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  GIVE(highest, -1);
}

// Memory.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Reply reply;
  request(&reply, "usage %d", current_card());
  *free = reply.first;
  GIVE(total, reply.second);
}

CUresult cuDeviceTotalMem(size_t* total, CUdevice card) {
  return cuMemGetInfo(&(size_t){0}, total);
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags flags) {
  GIVE(size, PAGE);
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  GIVE(start, number_for("reserve", size));
}

// The handle is the card's number plus one. The memory is counted when it is mapped.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  GIVE(handle, properties->location.id + 1);
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return request(0, "map %llu %llu %zu", handle - 1, start, size);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  madvise((void*)start, size, MADV_REMOVE);
  return cuMemFree(start);
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  *start = number_for("reserve", size);
  return cuMemMap(*start, size, 0, current_card() + 1, 0);
}

CUresult cuMemFree(CUdeviceptr start) { return request(0, "unmap %llu", start); }

CUresult cuMemHostAlloc(void** start, size_t size, unsigned flags) {
  return posix_memalign(start, 4096, size) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
  free(start);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  Reply reply;
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || request(&reply, "owner %llu", address))
    return CUDA_ERROR_INVALID_VALUE;
  GIVE((int*)value, reply.first);
}

// Modules.

static size_t size_of(const void* image) {
  if (strncmp(image, ELFMAG, SELFMAG)) return strlen(image);
  const Elf64_Ehdr* header = image;  // One of its two tables comes last.
  size_t after_sections = header->e_shoff + header->e_shnum * header->e_shentsize;
  size_t after_segments = header->e_phoff + header->e_phnum * header->e_phentsize;
  return after_sections > after_segments ? after_sections : after_segments;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (*lasting_error()) return *lasting_error();
  if (is_capturing()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  size_t size = size_of(image);
  long copy = (long)memcpy((void*)number_for("reserve", size), image, size);
  Reply reply;
  CUresult status = request(&reply, "load %d %ld %zu", current_card(), copy, size);
  *module = (CUmodule)reply.first;
  return status;
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetGlobal(CUdeviceptr* start, size_t* size, CUmodule module, const char* name) {
  Reply reply;
  CUresult status = request(&reply, "variable %ld %s", (long)module, name);
  if (start) *start = reply.first;
  if (size) *size = reply.second;
  return status;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  Reply reply;
  CUresult status = request(&reply, "function %ld %s", (long)module, name);
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){reply.first, reply.second};
  return status;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  GIVE(value, 0);
}
