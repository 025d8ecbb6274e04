/* Looks inside a run: the time of each kernel call, and the arena between calls. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

enum { LEAST_RUNS = 4, KEPT_RUNS = 255 };

struct ty_samples {
  double deadline;
  size_t width, least_runs, runs;
  float *rows; /* the latest KEPT_RUNS, in a ring */
};

typedef struct {
  double seconds, *milliseconds;
  size_t room; /* the calls that the caller knows of */
} profiling;

typedef struct {
  const int64_t *variants;
  size_t count;
  float *rows;
} comparing;

typedef struct {
  ty_visitor visit;
  void *user;
} tracing;

double ty_milliseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

ty_span ty_call_at(const ty_session *s, size_t call) { return TY_ITEMS(s->plan, ty_span, s->variant->calls)[call]; }

float *ty_next_sample(ty_samples *samples) {
  if (samples->runs >= samples->least_runs && !(ty_milliseconds() < samples->deadline)) return NULL;
  float *row = samples->rows + samples->runs++ % KEPT_RUNS * samples->width;
  return memset(row, 0, samples->width * sizeof *row);
}

static int ascending(const void *a, const void *b) {
  float x = *(const float *)a, y = *(const float *)b;
  return (x > y) - (x < y);
}

/* The first run is left out: it finds the caches cold and the memory untouched. */
static double median(const ty_samples *samples, size_t column) {
  float values[KEPT_RUNS];
  size_t first = samples->runs > KEPT_RUNS ? 0 : 1, count = (first ? samples->runs : KEPT_RUNS) - first;
  for (size_t i = 0; i < count; i++) values[i] = samples->rows[(first + i) * samples->width + column];
  qsort(values, count, sizeof *values, ascending);
  return values[count / 2];
}

/* A tenth stays, so that noise cannot make a call look free. */
static double without(double time, double cost) { return time - cost > time / 10 ? time - cost : time / 10; }

/* Every timestamp costs about the same, so finds the cost that makes the calls add up to a run without any. */
static void discount_timestamps(double *times, size_t calls, double whole) {
  double low = 0, high = 0;
  for (size_t i = 0; i < calls; i++) high += times[i] / calls;
  for (int halving = 0; halving < 40; halving++) {
    double cost = (low + high) / 2, sum = 0;
    for (size_t i = 0; i < calls; i++) sum += without(times[i], cost);
    *(sum > whole ? &low : &high) = cost;
  }
  for (size_t i = 0; i < calls; i++) times[i] = without(times[i], low);
}

static int profile(ty_session *s, void *argument) {
  const profiling *asked = argument;
  size_t calls = s->variant->calls.count;
  if (!calls) return TY_DONE;
  if (calls > asked->room)
    return ty_fail(TY_BAD_SHAPE, "this run makes more calls than the last; select the shapes and count them again");
  ty_samples samples = {ty_milliseconds() + 1e3 * asked->seconds, calls + 1, LEAST_RUNS, 0, NULL};
  samples.rows = malloc(KEPT_RUNS * samples.width * sizeof(float));
  if (!samples.rows) return ty_fail(TY_NO_MEMORY, "out of memory");
  int status = s->backend->sample(s, &samples);
  if (!status) {
    for (size_t i = 0; i < calls; i++) asked->milliseconds[i] = median(&samples, i);
    double whole = median(&samples, calls);
    if (whole > 0) discount_timestamps(asked->milliseconds, calls, whole);
  }
  free(samples.rows);
  return status;
}

int ty_time_calls(ty_session *s, const void *const *inputs, void *const *outputs, double seconds,
                  double *milliseconds) {
  if (!(seconds >= 0 && seconds <= 3600)) return ty_fail(TY_BAD_ARGUMENT, "seconds is %g; give 0 to 3600", seconds);
  if (!milliseconds) return ty_fail(TY_BAD_ARGUMENT, "the place for the times is NULL");
  profiling asked = {seconds, milliseconds, s ? s->variant->calls.count : 0};
  return ty_perform(s, inputs, outputs, 0, &(ty_work){profile, &asked});
}

static int compare(ty_session *s, void *argument) {
  const comparing *asked = argument;
  const ty_variant *selected = s->variant;
  size_t width = selected->calls.count + 1;
  int status = TY_DONE;
  for (size_t i = 0; i < asked->count && !status; i++) {
    s->variant = TY_ITEMS(s->plan, ty_variant, s->plan->variants) + asked->variants[i];
    status = s->backend->sample(s, &(ty_samples){0, width, 1, 0, asked->rows + i * width});
  }
  s->variant = selected;
  return status;
}

/* For the tuner: one sample of each of these variants in turn. All have the same ports and as many calls. */
int ty_time_variants(ty_session *s, const void *const *inputs, void *const *outputs, const int64_t *variants,
                     size_t count, float *rows) {
  return ty_perform(s, inputs, outputs, 0, &(ty_work){compare, &(comparing){variants, count, rows}});
}

static int trace(ty_session *s, void *argument) {
  const tracing *asked = argument;
  for (size_t call = 0; call < s->variant->calls.count; call++) {
    TY_TRY(s->backend->launch(s, ty_call_at(s, call)));
    TY_TRY(s->backend->await(s, s->stream));
    s->visiting = 1;
    int stop = asked->visit(asked->user, call);
    s->visiting = 0;
    if (stop) break;
  }
  return TY_DONE;
}

int ty_visit_calls(ty_session *s, const void *const *inputs, void *const *outputs, ty_visitor visit, void *user) {
  if (!visit) return ty_fail(TY_BAD_ARGUMENT, "the visitor is NULL");
  return ty_perform(s, inputs, outputs, 0, &(ty_work){trace, &(tracing){visit, user}});
}

int ty_read(ty_session *s, size_t offset, size_t bytes, void *data) {
  if (!s || !s->visiting) return ty_fail(TY_BAD_ARGUMENT, "the arena can be read only while a trace visits a call");
  size_t held = s->plan->arena_bytes;
  if (offset > held || bytes > held - offset)
    return ty_fail(TY_BAD_ARGUMENT, "the arena has %zu bytes, so %zu cannot be read at %zu", held, bytes, offset);
  if (!bytes) return TY_DONE;
  if (!data) return ty_fail(TY_BAD_ARGUMENT, "the place for the bytes is NULL");
  return ty_copy_arena(s, offset, data, bytes);
}
