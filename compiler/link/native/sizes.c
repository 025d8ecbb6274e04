/* Run-time sizes: reads them from the inputs' shapes, picks the first rung that holds them, and says why none does. */
#include "sizes.h"

#include <stdlib.h>
#include <string.h>

typedef long long number; /* for printing */

static size_t rungs(const ty_session *s) { return s->plan->variants.count; }
static const ty_variant *variant_at(const ty_session *s, size_t rung) {
  return TY_ITEMS(s->plan, ty_variant, s->plan->variants) + rung;
}
static const ty_port *port_in(const ty_session *s, size_t rung, size_t port) {
  return TY_ITEMS(s->plan, ty_port, variant_at(s, rung)->ports) + port;
}
static const uint64_t *terms_in(const ty_session *s, size_t rung, size_t port) {
  return TY_ITEMS(s->plan, uint64_t, TY_ITEMS(s->plan, ty_list, TY_SIZING(s, ty_rung, rungs)[rung].extents)[port]);
}
static size_t selected_rung(const ty_session *s) { return s->variant - variant_at(s, 0); }

static int64_t apply(uint64_t operation, int64_t a, int64_t b) {
  int64_t rest;
  switch (operation) {
    case TY_ADD: return (uint64_t)a + b;
    case TY_SUB: return (uint64_t)a - b;
    case TY_MUL: return (uint64_t)a * b;
    case TY_MIN: return a < b ? a : b;
    case TY_MAX: return a > b ? a : b;
  }
  if (!b) return 0;
  rest = a % b;
  if (rest && (rest < 0) != (b < 0)) rest += b;
  return operation == TY_FLOORMOD ? rest : (a - rest) / b;
}

void ty_evaluate(ty_session *s) {
  const ty_sizing *sizing = s->sizes->sizing;
  const ty_term *terms = TY_SIZING(s, ty_term, terms);
  int64_t *values = s->sizes->values;
  for (size_t i = sizing->dimensions.count + sizing->counts.count; i < sizing->terms.count; i++) {
    const ty_term *term = &terms[i];
    values[i] = term->operation == TY_NUMBER ? term->a : apply(term->operation, values[term->a], values[term->b]);
  }
}

/* With `shape` NULL, only the bytes. */
static size_t measure(const ty_session *s, size_t rung, size_t port, int counts_known, int64_t *shape) {
  const ty_port *about = port_in(s, rung, port);
  const uint64_t *terms = terms_in(s, rung, port);
  size_t bytes = about->element_bytes;
  for (size_t axis = 0; axis < about->shape.count; axis++) {
    int64_t most = TY_ITEMS(s->plan, int64_t, about->shape)[axis], extent = s->sizes->values[terms[axis]];
    if (extent > most || (!counts_known && TY_SIZING(s, ty_term, terms)[terms[axis]].counted)) extent = most;
    if (extent < 0) extent = 0;
    if (shape) shape[axis] = extent;
    bytes *= extent;
  }
  return bytes;
}

static size_t describe_in(ty_session *s, size_t rung, size_t port, int counts_known) {
  s->sizes->ranks[port] = port_in(s, rung, port)->shape.count;
  return measure(s, rung, port, counts_known, ty_shape_at(s, port));
}

size_t ty_shape_port(ty_session *s, size_t port, int counts_known) {
  return describe_in(s, selected_rung(s), port, counts_known);
}

int ty_is_counted(const ty_session *s, size_t port) {
  const uint64_t *terms = terms_in(s, selected_rung(s), port);
  for (size_t axis = 0; axis < ty_port_at(s, port)->shape.count; axis++)
    if (TY_SIZING(s, ty_term, terms)[terms[axis]].counted) return 1;
  return 0;
}

/* `flags` is NULL while their values are not known. */
static int covers(const ty_session *s, size_t rung, const uint64_t *flags) {
  const ty_rung *about = TY_SIZING(s, ty_rung, rungs) + rung;
  const ty_range *ranges = TY_ITEMS(s->plan, ty_range, about->ranges);
  for (size_t i = 0; i < about->ranges.count; i++)
    if (s->sizes->values[i] < ranges[i].least || s->sizes->values[i] > ranges[i].most) return 0;
  return !flags || (*flags & about->flag_mask) == about->flag_values;
}

static int inputs_agree(const ty_session *s, size_t rung) {
  for (size_t port = 0; port < s->plan->inputs; port++) {
    const int64_t *shape = s->sizes->tried[port];
    const uint64_t *terms = terms_in(s, rung, port);
    for (int axis = 0; shape && axis < s->sizes->ranks[port]; axis++)
      if (shape[axis] != s->sizes->values[terms[axis]]) return 0;
  }
  return 1;
}

static const ty_equation *failed_equation(const ty_session *s, size_t rung) {
  ty_list equal = TY_SIZING(s, ty_rung, rungs)[rung].equal;
  for (const ty_equation *one = TY_ITEMS(s->plan, ty_equation, equal), *end = one + equal.count; one < end; one++)
    if (s->sizes->values[one->left] != s->sizes->values[one->right]) return one;
  return NULL;
}

/* The axis on which a port would outgrow its capacity, or -1. */
static int overflow(const ty_session *s, size_t rung, size_t port) {
  ty_list capacity = port_in(s, rung, port)->shape;
  const uint64_t *terms = terms_in(s, rung, port);
  for (size_t axis = 0; axis < capacity.count; axis++)
    if (s->sizes->values[terms[axis]] > TY_ITEMS(s->plan, int64_t, capacity)[axis] &&
        !TY_SIZING(s, ty_term, terms)[terms[axis]].counted)
      return axis;
  return -1;
}

static int holds(const ty_session *s, size_t rung, const uint64_t *flags) {
  if (!covers(s, rung, flags) || !inputs_agree(s, rung) || failed_equation(s, rung)) return 0;
  for (size_t port = 0; port < s->ports; port++)
    if (overflow(s, rung, port) >= 0) return 0;
  return 1;
}

static int state_has_started(const ty_session *s) {
  for (size_t i = 0; i < s->sizes->sizing->states.count; i++)
    if (s->sizes->states[i].started) return 1;
  return 0;
}

static void add_shape(const int64_t *shape, int rank) {
  ty_add("[");
  for (int axis = 0; axis < rank; axis++) ty_add("%s%lld", axis ? ", " : "", (number)shape[axis]);
  ty_add("]");
}

static void add_term(const ty_session *s, uint64_t index) {
  const ty_term *term = TY_SIZING(s, ty_term, terms) + index;
  if (term->operation != TY_NUMBER) ty_add("%s = ", TY_TEXT(s->plan, term->text));
  ty_add("%lld", (number)s->sizes->values[index]);
}

static void add_sizes(const ty_session *s) {
  const ty_sizing *sizing = s->sizes->sizing;
  for (size_t i = 0; i < sizing->dimensions.count; i++) {
    ty_add(i ? ", " : " (");
    add_term(s, i);
    if (TY_SIZING(s, ty_dimension, dimensions)[i].port >= sizing->array_inputs) ty_add(" in the state");
  }
  if (sizing->dimensions.count) ty_add(")");
}

/* Refuses an extent that no rung for these sizes takes. Rungs that differ in an exact size each want another. */
static int check_extent(const ty_session *s, size_t port, int axis, const uint64_t *flags) {
  const int64_t *shape = s->sizes->tried[port], *values = s->sizes->values;
  int is_state = port >= s->sizes->sizing->array_inputs, listed = 0;
  for (size_t rung = 0; rung < rungs(s); rung++)
    if (covers(s, rung, flags) && values[terms_in(s, rung, port)[axis]] == shape[axis]) return TY_DONE;
  for (size_t rung = 0; rung < rungs(s); rung++) {
    uint64_t term = terms_in(s, rung, port)[axis];
    size_t first = 0;
    while (first < rung && !(covers(s, first, flags) && values[terms_in(s, first, port)[axis]] == values[term]))
      first++;
    if (first < rung || !covers(s, rung, flags)) continue;
    if (!listed++) {
      ty_fail(TY_BAD_SHAPE, "the %s '%s' has shape ", is_state ? "state" : "input",
              TY_TEXT(s->plan, ty_port_at(s, port)->name));
      add_shape(shape, s->sizes->ranks[port]);
      ty_add(", but its axis %d must be ", axis);
    } else
      ty_add(" or ");
    add_term(s, term);
  }
  if (!listed) return TY_DONE;
  add_sizes(s);
  if (state_has_started(s)) ty_add("; give inputs that continue the state, or reset it");
  return TY_BAD_SHAPE;
}

/* For a rung that takes every input's shape. */
static int check_rung(const ty_session *s, size_t rung) {
  const ty_equation *failed = failed_equation(s, rung);
  if (failed) {
    ty_fail(TY_BAD_SHAPE, "the model's operators do not fit together at these sizes");
    add_sizes(s);
    ty_add(": ");
    add_term(s, failed->left);
    ty_add(" must equal ");
    add_term(s, failed->right);
    if (state_has_started(s)) ty_add("; give inputs that continue the state, or reset it");
    return TY_BAD_SHAPE;
  }
  for (size_t i = 0; i < s->sizes->sizing->states.count; i++) {
    const ty_carried *state = TY_SIZING(s, ty_carried, states) + i;
    const ty_port *output = port_in(s, rung, state->output);
    int axis = overflow(s, rung, state->output);
    if (axis < 0) continue;
    ty_fail(TY_BAD_SHAPE, "the state is full: axis %d of '%s' has the range 0..%lld, and would reach ", axis,
            TY_TEXT(s->plan, ty_port_at(s, state->input)->name),
            (number)TY_ITEMS(s->plan, int64_t, output->shape)[axis]);
    add_term(s, terms_in(s, rung, state->output)[axis]);
    ty_add("; reset the state, or build the model with a longer range");
    return TY_BAD_SHAPE;
  }
  return TY_DONE;
}

static int explain(const ty_session *s, const uint64_t *flags) {
  const ty_sizing *sizing = s->sizes->sizing;
  for (size_t port = 0; port < s->plan->inputs; port++)
    for (int axis = 0; s->sizes->tried[port] && axis < s->sizes->ranks[port]; axis++)
      TY_TRY(check_extent(s, port, axis, flags));
  for (size_t rung = 0; rung < rungs(s); rung++)
    if (covers(s, rung, flags) && inputs_agree(s, rung)) TY_TRY(check_rung(s, rung));
  ty_fail(TY_BAD_SHAPE, "the library was not built for these sizes together");
  add_sizes(s);
  for (size_t i = 0; flags && i < sizing->flags.count; i++)
    ty_add(" %s '%s' %s", i ? "and" : "with", TY_TEXT(s->plan, ty_port_at(s, TY_SIZING(s, uint64_t, flags)[i])->name),
           *flags >> i & 1 ? "true" : "false");
  for (size_t rung = 0; rung < rungs(s); rung++)
    ty_add("; %s%s", rung ? "" : "it holds ", TY_TEXT(s->plan, variant_at(s, rung)->summary));
  return TY_BAD_SHAPE;
}

static int out_of_range(const ty_session *s, const ty_dimension *dimension, int64_t size) {
  const char *name = TY_TEXT(s->plan, dimension->name);
  number least = dimension->range.least, most = dimension->range.most;
  if (dimension->grows && size > most && state_has_started(s))
    return ty_fail(TY_BAD_SHAPE, "the state is full: %s is %lld, and its range is %lld..%lld; reset the state, or build"
                   " the model with a longer range", name, (number)size, least, most);
  return ty_fail(TY_BAD_SHAPE, "the dimension %s is %lld in '%s', but its range is %lld..%lld; stay within it, or build"
                 " the model with a wider range", name, (number)size,
                 TY_TEXT(s->plan, ty_port_at(s, dimension->port)->name), least, most);
}

/* Finds the first rung for the arrays' shapes, which are in `tried`, and for the state as it is. */
static int seek(ty_session *s, const uint64_t *flags, size_t *rung) {
  ty_sizes *sizes = s->sizes;
  for (size_t i = 0; i < sizes->sizing->states.count; i++) {
    size_t port = TY_SIZING(s, ty_carried, states)[i].input;
    sizes->tried[port] = sizes->states[i].started ? ty_shape_at(s, port) : NULL;
  }
  for (size_t i = 0; i < sizes->sizing->dimensions.count; i++) {
    const ty_dimension *dimension = TY_SIZING(s, ty_dimension, dimensions) + i;
    const int64_t *shape = dimension->port < s->plan->inputs ? sizes->tried[dimension->port] : NULL;
    int64_t size = sizes->values[i] = shape ? shape[dimension->axis] : dimension->range.least;
    if (size < dimension->range.least || size > dimension->range.most) return out_of_range(s, dimension, size);
  }
  ty_evaluate(s);
  for (*rung = 0; *rung < rungs(s); ++*rung)
    if (holds(s, *rung, flags)) return TY_DONE;
  return explain(s, flags);
}

static void take(ty_session *s, size_t rung) {
  s->variant = variant_at(s, rung);
  memcpy(s->sizes->selected, s->sizes->values, s->sizes->sizing->dimensions.count * sizeof(int64_t));
  for (size_t i = 0; i < s->sizes->sizing->array_outputs; i++)
    s->bytes[s->plan->inputs + i] = ty_shape_port(s, s->plan->inputs + i, 0);
  ty_shape_fresh_state(s);
}

/* Until the flags are read, the outputs and the calls are those of whichever rung has most. */
static void make_room_for(ty_session *s, size_t rung) {
  for (size_t port = s->plan->inputs; port < s->plan->inputs + s->sizes->sizing->array_outputs; port++)
    if (measure(s, rung, port, 0, NULL) > s->bytes[port]) s->bytes[port] = describe_in(s, rung, port, 0);
  if (variant_at(s, rung)->calls.count > s->variant->calls.count) s->variant = variant_at(s, rung);
}

int ty_choose_sizes(ty_session *s, const int *ranks, const int64_t *const *shapes) {
  ty_sizes *sizes = s->sizes;
  size_t arrays = sizes->sizing->array_inputs, rung;
  for (size_t port = 0; port < arrays; port++) {
    const char *name = TY_TEXT(s->plan, ty_port_at(s, port)->name);
    if (ranks[port] != sizes->ranks[port])
      return ty_fail(TY_BAD_SHAPE, "the input '%s' has %d axes, but must have %d", name, ranks[port],
                     sizes->ranks[port]);
    if (ranks[port] && !shapes[port]) return ty_fail(TY_BAD_ARGUMENT, "the shape of '%s' is NULL", name);
    sizes->tried[port] = shapes[port];
  }
  TY_TRY(seek(s, NULL, &rung));
  take(s, rung);
  for (size_t port = 0; port < arrays; port++) s->bytes[port] = ty_shape_port(s, port, 0);
  while (sizes->sizing->flags.count && ++rung < rungs(s))
    if (holds(s, rung, NULL)) make_room_for(s, rung);
  memcpy(sizes->room, s->bytes, s->ports * sizeof *s->bytes);
  sizes->has_selection = 1;
  return TY_DONE;
}

int ty_settle(ty_session *s, uint64_t flags) {
  ty_sizes *sizes = s->sizes;
  size_t rung;
  for (size_t port = 0; port < sizes->sizing->array_inputs; port++) sizes->tried[port] = ty_shape_at(s, port);
  TY_TRY(seek(s, &flags, &rung));
  for (size_t port = s->plan->inputs; port < s->plan->inputs + sizes->sizing->array_outputs; port++)
    if (measure(s, rung, port, 0, NULL) > sizes->room[port])
      return ty_fail(TY_BAD_SHAPE, "the output '%s' has grown with the state; select the shapes again, and give it the"
                     " room that it then needs", TY_TEXT(s->plan, ty_port_at(s, port)->name));
  take(s, rung);
  return TY_DONE;
}

int ty_open_sizes(ty_session *s) {
  const ty_sizing *sizing = TY_AT(s->plan, ty_sizing, s->plan->sizing);
  size_t dimensions = sizing->dimensions.count, extents = s->ports * sizing->most_rank;
  size_t words = sizing->terms.count + 2 * dimensions + extents;
  size_t rest = sizing->states.count * sizeof(ty_held) + s->ports * (sizeof(void *) + sizeof(size_t) + sizeof(int));
  ty_sizes *sizes = s->sizes = calloc(1, sizeof *sizes + words * sizeof(int64_t) + rest);
  if (!sizes) return ty_fail(TY_NO_MEMORY, "out of memory");
  sizes->sizing = sizing;
  sizes->values = (int64_t *)(sizes + 1);
  sizes->selected = sizes->values + sizing->terms.count;
  sizes->written = sizes->selected + dimensions;
  sizes->shapes = sizes->written + dimensions;
  sizes->states = (ty_held *)(sizes->shapes + extents);
  sizes->tried = (const int64_t **)(sizes->states + sizing->states.count);
  sizes->room = (size_t *)(sizes->tried + s->ports);
  sizes->ranks = (int *)(sizes->room + s->ports);
  memset(sizes->written, -1, dimensions * sizeof(int64_t));
  for (size_t port = 0; port < s->ports; port++) sizes->ranks[port] = ty_port_at(s, port)->shape.count;
  for (size_t port = 0; port < sizing->array_inputs; port++)
    sizes->tried[port] = TY_ITEMS(s->plan, int64_t, TY_SIZING(s, ty_list, first_shapes)[port]);
  ty_choose_sizes(s, sizes->ranks, sizes->tried); /* if the linker found none that fit, a run asks for some */
  return TY_DONE;
}

int ty_size_of(const ty_session *s, const char *name, int64_t *size) {
  if (!s || !name || !size) return ty_fail(TY_BAD_ARGUMENT, "the context, the name or the place for the size is NULL");
  for (size_t i = 0; s->sizes && i < s->sizes->sizing->dimensions.count; i++) {
    const ty_dimension *dimension = TY_SIZING(s, ty_dimension, dimensions) + i;
    if (strcmp(name, TY_TEXT(s->plan, dimension->name))) continue;
    int of_state = dimension->port >= s->sizes->sizing->array_inputs && dimension->port < s->plan->inputs;
    *size = of_state ? ty_shape_at(s, dimension->port)[dimension->axis] : s->sizes->selected[i];
    return TY_DONE;
  }
  return ty_fail(TY_BAD_ARGUMENT, "no dimension with a range is called '%s'", name);
}

void ty_describe_sized(const ty_session *s, size_t port, ty_description *description) {
  description->rank = s->sizes->ranks[port];
  description->shape = ty_shape_at(s, port);
  description->bytes = ty_port_at(s, port)->element_bytes;
  for (int axis = 0; axis < description->rank; axis++) description->bytes *= description->shape[axis];
}
