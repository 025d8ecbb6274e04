/* What every backend shares: opening, choosing a variant, checking arguments, and errors. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

unsigned ty_forks;
static _Thread_local char message[2048];
static pthread_mutex_t shared = PTHREAD_MUTEX_INITIALIZER;

int ty_fail(int status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

void ty_add(const char *format, ...) {
  size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
}

const char *ty_message(void) { return message; }
void ty_lock(void) { pthread_mutex_lock(&shared); }
void ty_unlock(void) { pthread_mutex_unlock(&shared); }

static void after_fork(void) {
  ty_forks++;
  ty_unlock();
}

static void watch_forks(void) { pthread_atfork(ty_lock, ty_unlock, after_fork); }

const ty_port *ty_port_at(const ty_session *s, size_t port) {
  return TY_ITEMS(s->plan, ty_port, s->variant->ports) + port;
}

static size_t arrays(const ty_plan *plan, int outputs) {
  const ty_sizing *sizing = TY_AT(plan, ty_sizing, plan->sizing);
  if (!plan->sizing) return outputs ? plan->outputs : plan->inputs;
  return outputs ? sizing->array_outputs : sizing->array_inputs;
}

void ty_describe_port(const ty_session *s, size_t port, ty_description *description) {
  const ty_port *about = ty_port_at(s, port);
  *description = (ty_description){TY_TEXT(s->plan, about->name), TY_TEXT(s->plan, about->dtype), about->shape.count,
                                  TY_ITEMS(s->plan, int64_t, about->shape), about->bytes};
  if (s->sizes) ty_describe_sized(s, port, description);
}

int ty_describe(const ty_session *s, int is_output, int index, ty_description *description) {
  if (!s || !description) return ty_fail(TY_BAD_ARGUMENT, "the context or the place for the tensor is NULL");
  int count = arrays(s->plan, is_output);
  if (index < 0 || index >= count) return ty_fail(TY_BAD_ARGUMENT, "index is %d, but there are %d", index, count);
  ty_describe_port(s, (is_output ? s->plan->inputs : 0) + index, description);
  return TY_DONE;
}

int ty_rung_number(const ty_session *s, int *number) {
  if (!s || !number) return ty_fail(TY_BAD_ARGUMENT, "the context or the place for the number is NULL");
  *number = s->variant - TY_ITEMS(s->plan, ty_variant, s->plan->variants);
  return TY_DONE;
}

void *ty_address(const ty_session *s, const ty_place *place) {
  return (void *)((uintptr_t)s->regions[place->region] + place->offset);
}

int ty_open(ty_session **session, const ty_plan *plan, const ty_kernel *kernels, int threads, int device, void *stream,
            const char *weights_path) {
  static const ty_backend *const backends[] = {&ty_cpu, &ty_cuda, &ty_opencl};
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (threads < 0 || threads > 1024)
    return ty_fail(TY_BAD_ARGUMENT, "threads is %d; give 1 to 1024, or 0 for the default", threads);
  if (device < 0) return ty_fail(TY_BAD_ARGUMENT, "device is %d; devices count from 0", device);
  pthread_once(&once, watch_forks);

  size_t ports = plan->inputs + plan->outputs;
  size_t regions = ports + plan->arena_pieces.count + plan->weight_pieces.count;
  ty_session *s = calloc(1, sizeof *s + (2 * ports + regions) * sizeof(void *) + ports * (sizeof(size_t) + 1));
  if (!s) return ty_fail(TY_NO_MEMORY, "out of memory");
  s->plan = plan;
  s->variant = TY_ITEMS(plan, ty_variant, plan->variants);
  s->kernels = kernels;
  s->backend = backends[plan->kind];
  s->weights_path = weights_path;
  s->threads = threads;
  s->device = device;
  s->stream = stream;
  s->ports = ports;
  s->given = (void **)(s + 1);
  s->regions = s->given + ports;
  s->staging = s->regions + regions;
  s->bytes = (size_t *)(s->staging + ports);
  s->staged = (char *)(s->bytes + ports);
  s->forks = ty_forks;
  int status = plan->sizing ? ty_open_sizes(s) : TY_DONE;
  if (!status) status = s->backend->open(s);
  if (status)
    ty_close(s);
  else
    *session = s;
  return status;
}

static int inherited_gpu(const ty_session *s) { return s->plan->kind != TY_KIND_CPU && s->forks != ty_forks; }

void ty_close(ty_session *s) {
  if (!s) return;
  /* A driver's handles belong to the parent, and touching them here could hang. */
  if (s->state && !inherited_gpu(s)) s->backend->close(s);
  free(s->sizes);
  free(s);
}

static int usable(const ty_session *s) {
  if (!s) return ty_fail(TY_BAD_ARGUMENT, "the context is NULL");
  if (inherited_gpu(s))
    return ty_fail(TY_UNSUPPORTED, "a GPU's driver does not survive a fork; fork first, then create the context");
  return TY_DONE;
}

/* The mark names the process, so one left by a thread that a fork did not copy counts as free. */
static int claim(ty_session *s) {
  TY_TRY(usable(s));
  if (atomic_exchange(&s->busy, ty_forks + 1) == ty_forks + 1)
    return ty_fail(TY_BUSY, "the context is in use on another thread; create one context for each thread");
  return TY_DONE;
}

static int finish(ty_session *s, int status) {
  atomic_store_explicit(&s->busy, 0, memory_order_release);
  return status;
}

static int takes(const ty_plan *plan, const ty_variant *variant, const int *ranks, const int64_t *const *shapes) {
  for (size_t i = 0; i < plan->inputs; i++) {
    ty_list shape = TY_ITEMS(plan, ty_port, variant->ports)[i].shape;
    if ((uint64_t)ranks[i] != shape.count) return 0;
    if (shape.count && (!shapes[i] || memcmp(shapes[i], TY_ITEMS(plan, int64_t, shape), 8 * shape.count))) return 0;
  }
  return 1;
}

int ty_choose(ty_session *s, const int *ranks, const int64_t *const *shapes) {
  TY_TRY(claim(s));
  const ty_plan *plan = s->plan;
  if (arrays(plan, 0) && (!ranks || !shapes)) return finish(s, ty_fail(TY_BAD_ARGUMENT, "ranks or shapes is NULL"));
  if (s->sizes) return finish(s, ty_choose_sizes(s, ranks, shapes));
  const ty_variant *variants = TY_ITEMS(plan, ty_variant, plan->variants);
  for (size_t v = 0; v < plan->variants.count; v++) {
    if (!takes(plan, &variants[v], ranks, shapes)) continue;
    s->variant = &variants[v];
    return finish(s, TY_DONE);
  }
  ty_fail(TY_BAD_SHAPE, "the library was not built for these input shapes; it holds");
  for (size_t v = 0; v < plan->variants.count; v++) ty_add("%s %s", v ? ";" : "", TY_TEXT(plan, variants[v].summary));
  return finish(s, TY_BAD_SHAPE);
}

/* Kernels assume that no output shares memory with another array. */
int ty_check_pointers(const ty_session *s) {
  for (size_t i = s->plan->inputs; i < s->ports; i++) {
    for (size_t j = 0; j < i && s->bytes[i]; j++) {
      uintptr_t a = (uintptr_t)s->given[i], b = (uintptr_t)s->given[j];
      if (s->bytes[j] && a < b + s->bytes[j] && b < a + s->bytes[i])
        return ty_fail(TY_BAD_ARGUMENT, "the output '%s' overlaps '%s'; give each output its own memory",
                       TY_TEXT(s->plan, ty_port_at(s, i)->name), TY_TEXT(s->plan, ty_port_at(s, j)->name));
    }
  }
  return TY_DONE;
}

int ty_give(ty_session *s, size_t port, const void *pointer) {
  s->regions[port] = s->given[port] = (void *)pointer;
  if (pointer || !s->bytes[port]) return TY_DONE;
  return ty_fail(TY_BAD_ARGUMENT, "the pointer for '%s' is NULL", TY_TEXT(s->plan, ty_port_at(s, port)->name));
}

static int bind_ports(ty_session *s, const void *const *inputs, void *const *outputs) {
  size_t first_output = s->plan->inputs;
  if ((first_output && !inputs) || (s->plan->outputs && !outputs))
    return ty_fail(TY_BAD_ARGUMENT, "the list of inputs or of outputs is NULL");
  for (size_t i = 0; i < s->ports; i++) {
    s->bytes[i] = ty_port_at(s, i)->bytes;
    TY_TRY(ty_give(s, i, i < first_output ? inputs[i] : outputs[i - first_output]));
  }
  return TY_DONE;
}

static int perform(ty_session *s, const void *const *inputs, void *const *outputs, int on_device, const ty_work *work,
                   int advances) {
  TY_TRY(claim(s));
  if (s->sizes) return finish(s, ty_perform_sized(s, inputs, outputs, on_device, work, advances));
  int status = bind_ports(s, inputs, outputs);
  return finish(s, status ? status : s->backend->execute(s, on_device, work));
}

/* The only run that moves the state on. */
int ty_execute(ty_session *s, const void *const *inputs, void *const *outputs, int on_device) {
  return perform(s, inputs, outputs, on_device, NULL, 1);
}

int ty_perform(ty_session *s, const void *const *inputs, void *const *outputs, int on_device, const ty_work *work) {
  return perform(s, inputs, outputs, on_device, work, 0);
}

int ty_between_runs(ty_session *s, const ty_work *work) {
  TY_TRY(claim(s));
  return finish(s, s->backend->within ? s->backend->within(s, work) : work->perform(s, work->argument));
}

/* For timing: no call into the library comes between the runs. */
int ty_repeat(ty_session *s, const void *const *inputs, void *const *outputs, int64_t count) {
  while (count-- > 0) TY_TRY(ty_perform(s, inputs, outputs, 1, NULL));
  return TY_DONE;
}

int ty_await(ty_session *s, void *stream) {
  TY_TRY(usable(s));
  return s->backend->await(s, stream ? stream : s->stream);
}

int ty_order(ty_session *s, void *stream, int ours_first) {
  TY_TRY(claim(s));
  if (!s->backend->order) return finish(s, ty_fail(TY_UNSUPPORTED, "only a CUDA library orders streams"));
  return finish(s, stream == s->stream ? TY_DONE : s->backend->order(s, stream, ours_first));
}

int ty_is_captured(ty_session *s, int *answer) {
  TY_TRY(usable(s));
  if (!answer) return ty_fail(TY_BAD_ARGUMENT, "the place for the answer is NULL");
  *answer = 0;
  return s->backend->capturing ? s->backend->capturing(s, answer) : TY_DONE;
}
