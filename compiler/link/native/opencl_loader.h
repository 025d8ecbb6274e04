/* The part of OpenCL 1.2 that we use, so that building needs no headers. Handles are `void *`. */
#ifndef TUNEYARD_OPENCL_LOADER_H
#define TUNEYARD_OPENCL_LOADER_H

#include <stddef.h>
#include <stdint.h>

enum {
  CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  CL_OUT_OF_HOST_MEMORY = -6,
  CL_INVALID_BUFFER_SIZE = -61,
  CL_MEM_READ_WRITE = 1,
  CL_DEVICE_TYPE_GPU = 4,
  CL_DEVICE_TYPE = 0x1000,
  CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
  CL_DEVICE_ADDRESS_BITS = 0x100d,
  CL_DEVICE_MAX_PARAMETER_SIZE = 0x1017,
  CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
  CL_DEVICE_NAME = 0x102b,
  CL_QUEUE_CONTEXT = 0x1090,
  CL_QUEUE_DEVICE = 0x1091,
  CL_QUEUE_PROPERTIES = 0x1093,
  CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1,
  CL_QUEUE_PROFILING_ENABLE = 2,
  CL_PROFILING_COMMAND_START = 0x1282,
  CL_PROFILING_COMMAND_END = 0x1283,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_BUFFER_CREATE_TYPE_REGION = 0x1220,
};
#define CL_DEVICE_TYPE_ALL 0xffffffffu

/* Each function's result, name and parameters. */
#define OPENCL_FUNCTIONS(X)                                                                                         \
  X(int, clGetPlatformIDs, (unsigned, void **, unsigned *))                                                         \
  X(int, clGetDeviceIDs, (void *, uint64_t, unsigned, void **, unsigned *))                                         \
  X(int, clGetDeviceInfo, (void *, unsigned, size_t, void *, size_t *))                                             \
  X(void *, clCreateContext, (const intptr_t *, unsigned, void *const *, void *, void *, int *))                    \
  X(void *, clCreateCommandQueue, (void *, void *, uint64_t, int *))                                                \
  X(int, clGetCommandQueueInfo, (void *, unsigned, size_t, void *, size_t *))                                       \
  X(int, clRetainCommandQueue, (void *))                                                                            \
  X(int, clReleaseCommandQueue, (void *))                                                                           \
  X(void *, clCreateProgramWithSource, (void *, unsigned, const char **, const size_t *, int *))                    \
  X(int, clBuildProgram, (void *, unsigned, void *const *, const char *, void *, void *))                           \
  X(int, clGetProgramBuildInfo, (void *, void *, unsigned, size_t, void *, size_t *))                               \
  X(int, clReleaseProgram, (void *))                                                                                \
  X(void *, clCreateKernel, (void *, const char *, int *))                                                          \
  X(int, clSetKernelArg, (void *, unsigned, size_t, const void *))                                                  \
  X(int, clReleaseKernel, (void *))                                                                                 \
  X(void *, clCreateBuffer, (void *, uint64_t, size_t, void *, int *))                                              \
  X(void *, clCreateSubBuffer, (void *, uint64_t, unsigned, const void *, int *))                                   \
  X(int, clReleaseMemObject, (void *))                                                                              \
  X(int, clEnqueueWriteBuffer, (void *, void *, unsigned, size_t, size_t, const void *, unsigned, void *, void *))  \
  X(int, clEnqueueReadBuffer, (void *, void *, unsigned, size_t, size_t, void *, unsigned, void *, void *))         \
  X(int, clEnqueueCopyBuffer, (void *, void *, void *, size_t, size_t, size_t, unsigned, void *, void *))           \
  X(int, clEnqueueFillBuffer, (void *, void *, const void *, size_t, size_t, size_t, unsigned, void *, void *))     \
  X(int, clEnqueueNDRangeKernel,                                                                                    \
    (void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void *, void *))           \
  X(int, clGetEventProfilingInfo, (void *, unsigned, size_t, void *, size_t *))                                     \
  X(int, clReleaseEvent, (void *))                                                                                  \
  X(int, clFlush, (void *))                                                                                         \
  X(int, clFinish, (void *))

#endif
