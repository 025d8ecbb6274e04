/* Runs a plan. A library exports none of these names, so several can share a process. */
#ifndef TUNEYARD_RUNTIME_H
#define TUNEYARD_RUNTIME_H

#include <stdatomic.h>
#include <stddef.h>

#include "plan.h"

/* model.h gives the same numbers. */
enum { TY_DONE, TY_BAD_ARGUMENT, TY_BAD_SHAPE, TY_NO_MEMORY, TY_BAD_WEIGHTS, TY_UNSUPPORTED, TY_DEVICE_FAULT, TY_BUSY };

#define TY_TRY(call)              \
  do {                            \
    int status_ = (call);         \
    if (status_) return status_;  \
  } while (0)

typedef void (*ty_kernel)(void *const *buffers, int64_t task, void *scratch);
typedef struct ty_session ty_session;
typedef struct ty_weights ty_weights;
typedef struct ty_samples ty_samples;
typedef int (*ty_visitor)(void *user, int call);

/* What takes the place of a plain run, between fetching the inputs and delivering the outputs. */
typedef struct {
  int (*perform)(ty_session *, void *argument);
  void *argument;
} ty_work;

typedef struct {
  int (*open)(ty_session *); /* close follows even if it fails */
  int (*execute)(ty_session *, int on_device, const ty_work * /* or NULL */);
  int (*launch)(ty_session *, ty_span);      /* within a ty_work */
  int (*sample)(ty_session *, ty_samples *); /* likewise; times one run for each ty_next_sample */
  int (*await)(ty_session *, void *stream);
  void (*close)(ty_session *);
  int (*allocate)(ty_session *, size_t bytes, void **memory);
  int (*upload)(ty_session *, void *memory, size_t offset, const void *data, size_t bytes);
  int (*download)(ty_session *, void *memory, size_t offset, void *data, size_t bytes);
  void (*release)(ty_session *, void *memory);
  int (*order)(ty_session *, void *stream, int ours_first); /* these two are CUDA's alone */
  int (*capturing)(ty_session *, int *answer);
} ty_backend;

struct ty_session {
  const ty_plan *plan;
  const ty_variant *variant;
  const ty_kernel *kernels; /* on a CPU, one for each function */
  const ty_backend *backend;
  const char *weights_path; /* valid while opening */
  int threads, device;
  void *stream;
  void *state; /* the backend's */
  ty_weights *weights;
  size_t ports;
  void **given;   /* the caller's pointer for each port */
  void **regions; /* what the kernels get for each region */
  unsigned forks; /* ty_forks when its threads or its device were set up */
  int visiting;   /* a trace waits for its visitor */
  atomic_uint busy;
};

extern const ty_backend ty_cpu, ty_cuda, ty_opencl;
extern unsigned ty_forks; /* how many forks lie between the first session and this process */

int ty_open(ty_session **, const ty_plan *, const ty_kernel *, int threads, int device, void *stream,
            const char *weights_path);
int ty_choose(ty_session *, const int *ranks, const int64_t *const *shapes);
int ty_execute(ty_session *, const void *const *inputs, void *const *outputs, int on_device);
int ty_repeat(ty_session *, const void *const *inputs, void *const *outputs, int64_t count);
int ty_perform(ty_session *, const void *const *inputs, void *const *outputs, int on_device, const ty_work *);
int ty_time_calls(ty_session *, const void *const *inputs, void *const *outputs, double seconds, double *milliseconds);
int ty_time_variants(ty_session *, const void *const *inputs, void *const *outputs, const int64_t *variants,
                     size_t count, float *rows);
int ty_visit_calls(ty_session *, const void *const *inputs, void *const *outputs, ty_visitor, void *user);
int ty_read(ty_session *, size_t offset, size_t bytes, void *data);
int ty_await(ty_session *, void *stream);
int ty_order(ty_session *, void *stream, int ours_first);
int ty_is_captured(ty_session *, int *answer);
void ty_close(ty_session *);
const char *ty_message(void);

/* For the backends. */
int ty_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
const ty_port *ty_port_at(const ty_session *, size_t port);
size_t ty_port_capacity(const ty_session *, size_t port); /* its bytes in the largest variant */
void *ty_address(const ty_session *, const ty_place *);
int ty_check_pointers(const ty_session *);
ty_span ty_call_at(const ty_session *, size_t call);
double ty_milliseconds(void);
uint32_t ty_crc32(uint32_t so_far, const void *data, size_t bytes);

/* Zeros to fill with one run's milliseconds, or NULL when there are enough runs. There is one for each call, and where
 * timestamps delay the kernels, one more for a whole run without them. */
float *ty_next_sample(ty_samples *);

/* Allocates the arena and loads the weights, which sessions with one `owner` (a device) share. */
int ty_take_memory(ty_session *, const void *owner);
void ty_drop_memory(ty_session *);
int ty_copy_arena(ty_session *, size_t offset, void *data, size_t bytes);

/* One lock for what sessions share. It is held across a fork, so the child finds it free. */
void ty_lock(void);
void ty_unlock(void);

#endif
