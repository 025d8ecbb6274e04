/* State: tensors that a session keeps from one run to the next. Each has the strides of its capacity. */
#include <string.h>

#include "sizes.h"

/* Called for each stretch of memory that is in use, in order. */
typedef int (*stretch_visitor)(ty_session *, void *memory, size_t offset, size_t bytes, void *cursor);

typedef struct {
  size_t index;
  const int64_t *shape;
  char *data;
} copying;

static const ty_carried *carried(const ty_session *s, size_t index) { return TY_SIZING(s, ty_carried, states) + index; }
static size_t states(const ty_session *s) { return s->sizes ? s->sizes->sizing->states.count : 0; }

static int each_stretch(ty_session *s, size_t port, const int64_t *shape, void *memory, stretch_visitor visit,
                        void *cursor) {
  const ty_port *about = ty_port_at(s, port);
  const int64_t *capacity = TY_ITEMS(s->plan, int64_t, about->shape);
  size_t outer = about->shape.count, bytes = about->element_bytes, stride = bytes, count = 1;
  for (; outer && bytes == stride; outer--) bytes *= shape[outer - 1], stride *= capacity[outer - 1];
  for (size_t axis = 0; axis < outer; axis++) count *= shape[axis];
  for (size_t stretch = 0; bytes && stretch < count; stretch++) {
    size_t offset = 0, rest = stretch, step = stride;
    for (size_t axis = outer; axis-- > 0; rest /= shape[axis], step *= capacity[axis])
      offset += rest % shape[axis] * step;
    TY_TRY(visit(s, memory, offset, bytes, cursor));
  }
  return TY_DONE;
}

static int note_end(ty_session *s, void *memory, size_t offset, size_t bytes, void *end) {
  (void)s, (void)memory;
  *(size_t *)end = offset + bytes;
  return TY_DONE;
}

static int poison_before(ty_session *s, void *memory, size_t offset, size_t bytes, void *end) {
  size_t start = *(size_t *)end;
  if (offset > start) TY_TRY(s->backend->fill(s, memory, start, TY_POISON_BYTE, 1, offset - start));
  return note_end(s, memory, offset, bytes, end);
}

static int download(ty_session *s, void *memory, size_t offset, size_t bytes, void *cursor) {
  return s->backend->download(s, memory, offset, (*(char **)cursor += bytes) - bytes, bytes);
}

static int upload(ty_session *s, void *memory, size_t offset, size_t bytes, void *cursor) {
  return s->backend->upload(s, memory, offset, (*(char **)cursor += bytes) - bytes, bytes);
}

static int reserve(ty_session *s, size_t index, void **memory) {
  size_t bytes = carried(s, index)->bytes;
  if (*memory || !bytes) return TY_DONE;
  return (s->backend->reserve ? s->backend->reserve : s->backend->allocate)(s, bytes, memory);
}

static int in_place(const ty_session *s, size_t index) {
  return TY_ITEMS(s->plan, uint64_t, ty_rung_of(s, s->variant)->in_place)[index];
}

static int poison(ty_session *s, size_t index) {
  const ty_carried *state = carried(s, index);
  const ty_held *held = &s->sizes->states[index];
  size_t end = 0;
  TY_TRY(each_stretch(s, state->input, ty_shape_at(s, state->input), held->now, poison_before, &end));
  TY_TRY(poison_before(s, held->now, state->bytes, 0, &end));
  return held->spare ? s->backend->fill(s, held->spare, 0, TY_POISON_BYTE, 1, state->bytes) : TY_DONE;
}

int ty_place_state(ty_session *s) {
  for (size_t i = 0; i < states(s); i++) {
    const ty_carried *state = carried(s, i);
    ty_held *held = &s->sizes->states[i];
    TY_TRY(reserve(s, i, &held->now));
    if (!in_place(s, i)) TY_TRY(reserve(s, i, &held->spare));
    s->regions[state->input] = held->now;
    s->regions[state->output] = in_place(s, i) ? held->now : held->spare;
    size_t end = 0;
    if (!held->started) each_stretch(s, state->input, ty_shape_at(s, state->input), NULL, note_end, &end);
    if (end) TY_TRY(s->backend->fill(s, held->now, 0, 0, 1, end));
    if (s->sizes->poisons) TY_TRY(poison(s, i));
  }
  return TY_DONE;
}

void ty_advance_state(ty_session *s) {
  for (size_t i = 0; i < states(s); i++) {
    const ty_carried *state = carried(s, i);
    ty_held *held = &s->sizes->states[i];
    ty_shape_port(s, state->output, 1);
    size_t rank = s->sizes->ranks[state->input];
    memcpy(ty_shape_at(s, state->input), ty_shape_at(s, state->output), rank * sizeof(int64_t));
    *held = in_place(s, i) ? (ty_held){held->now, held->spare, 1} : (ty_held){held->spare, held->now, 1};
  }
}

void ty_shape_fresh_state(ty_session *s) {
  for (size_t i = 0; i < states(s); i++)
    if (!s->sizes->states[i].started) ty_shape_port(s, carried(s, i)->input, 0);
}

void ty_release_state(ty_session *s) {
  for (size_t i = 0; i < states(s); i++) {
    if (s->sizes->states[i].now) s->backend->release(s, s->sizes->states[i].now);
    if (s->sizes->states[i].spare) s->backend->release(s, s->sizes->states[i].spare);
  }
}

static int empty(ty_session *s, void *unused) {
  (void)unused;
  if (!states(s)) return TY_DONE;
  ty_sizes *sizes = s->sizes;
  for (size_t i = 0; i < states(s); i++) sizes->states[i].started = 0;
  for (size_t i = 0; i < sizes->sizing->dimensions.count; i++) {
    const ty_dimension *dimension = TY_SIZING(s, ty_dimension, dimensions) + i;
    sizes->values[i] = dimension->port < sizes->sizing->array_inputs ? sizes->selected[i] : dimension->range.least;
  }
  ty_evaluate(s);
  ty_shape_fresh_state(s);
  return TY_DONE;
}

int ty_empty_state(ty_session *s) { return ty_between_runs(s, &(ty_work){empty, NULL}); }

static int check_index(const ty_session *s, size_t index) {
  if (index < states(s)) return TY_DONE;
  return ty_fail(TY_BAD_ARGUMENT, "index is %d, but there are %zu", (int)index, states(s));
}

int ty_describe_state(const ty_session *s, int index, ty_description *description) {
  if (!s || !description) return ty_fail(TY_BAD_ARGUMENT, "the context or the place for the tensor is NULL");
  TY_TRY(check_index(s, index));
  ty_describe_port(s, carried(s, index)->input, description);
  return TY_DONE;
}

static int copy_out(ty_session *s, void *argument) {
  copying *asked = argument;
  ty_description about;
  TY_TRY(ty_describe_state(s, asked->index, &about));
  if (!about.bytes) return TY_DONE;
  if (!asked->data) return ty_fail(TY_BAD_ARGUMENT, "the place for '%s' is NULL", about.name);
  const ty_held *held = &s->sizes->states[asked->index];
  if (held->started)
    return each_stretch(s, carried(s, asked->index)->input, about.shape, held->now, download, &asked->data);
  memset(asked->data, 0, about.bytes);
  return TY_DONE;
}

int ty_copy_state_out(ty_session *s, int index, void *data) {
  return ty_between_runs(s, &(ty_work){copy_out, &(copying){index, NULL, data}});
}

static int copy_in(ty_session *s, void *argument) {
  copying *asked = argument;
  ty_description about;
  TY_TRY(ty_describe_state(s, asked->index, &about));
  if (about.rank && !asked->shape) return ty_fail(TY_BAD_ARGUMENT, "the shape of '%s' is NULL", about.name);
  size_t port = carried(s, asked->index)->input, elements = 1;
  const int64_t *capacity = TY_ITEMS(s->plan, int64_t, ty_port_at(s, port)->shape);
  for (int axis = 0; axis < about.rank; elements *= asked->shape[axis++])
    if (asked->shape[axis] < 0 || asked->shape[axis] > capacity[axis])
      return ty_fail(TY_BAD_SHAPE, "axis %d of the state '%s' has the range 0..%lld, so it cannot be %lld", axis,
                     about.name, (long long)capacity[axis], (long long)asked->shape[axis]);
  if (elements && !asked->data) return ty_fail(TY_BAD_ARGUMENT, "the pointer for '%s' is NULL", about.name);
  ty_held *held = &s->sizes->states[asked->index];
  TY_TRY(reserve(s, asked->index, &held->now));
  TY_TRY(s->backend->await(s, s->stream)); /* an upload does not keep its order with the runs */
  TY_TRY(each_stretch(s, port, asked->shape, held->now, upload, &asked->data));
  if (about.rank) memmove(ty_shape_at(s, port), asked->shape, about.rank * sizeof(int64_t));
  held->started = 1;
  return TY_DONE;
}

int ty_copy_state_in(ty_session *s, int index, const int64_t *shape, const void *data) {
  return ty_between_runs(s, &(ty_work){copy_in, &(copying){index, shape, (char *)data}});
}
