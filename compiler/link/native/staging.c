/* One run with run-time sizes. Kernels may touch a port anywhere up to its capacity, so an array that is smaller goes
 * through the session's own buffer. The backend brings the others as it does at fixed sizes. */
#include "sizes.h"

/* Tokens and positions tend to have a new address at every step, and each address would cost CUDA a graph. */
enum { ALWAYS_STAGED_BYTES = 4096 };

typedef struct {
  const ty_work *work; /* or NULL for a plain run */
  int on_device;
} running;

static int is_array(const ty_session *s, size_t port) {
  const ty_sizing *sizing = s->sizes->sizing;
  return port < s->plan->inputs ? port < sizing->array_inputs : port - s->plan->inputs < sizing->array_outputs;
}

static int is_staged(const ty_session *s, size_t port) {
  if (!is_array(s, port) || s->bytes[port] != ty_port_at(s, port)->bytes || ty_is_counted(s, port)) return 1;
  return s->plan->kind == TY_KIND_CUDA && s->sizes->sizing->states.count && s->bytes[port] <= ALWAYS_STAGED_BYTES;
}

static int poison(ty_session *s, void *memory, size_t bytes) {
  return memory && bytes ? s->backend->fill(s, memory, 0, TY_POISON_BYTE, 1, bytes) : TY_DONE;
}

static int poison_arena(ty_session *s) {
  size_t used = ty_rung_of(s, s->variant)->arena_bytes;
  for (size_t i = 0; i < s->plan->arena_pieces.count; i++) {
    ty_piece piece = TY_ITEMS(s->plan, ty_piece, s->plan->arena_pieces)[i];
    size_t bytes = used > piece.offset ? used - piece.offset : 0;
    TY_TRY(poison(s, s->regions[s->ports + i], bytes < piece.bytes ? bytes : piece.bytes));
  }
  return TY_DONE;
}

static int stage(ty_session *s, size_t port) {
  TY_TRY(ty_stage(s, port));
  return s->sizes->poisons ? poison(s, s->regions[port], ty_port_at(s, port)->bytes) : TY_DONE;
}

/* In the stream's order, so that runs which are only enqueued each see their own. */
static int write_sizes(ty_session *s) {
  ty_sizes *sizes = s->sizes;
  size_t port = sizes->sizing->sizes_port;
  if (port >= s->ports) return TY_DONE;
  TY_TRY(ty_stage(s, port));
  for (size_t i = 0; i < sizes->sizing->dimensions.count; i++) {
    if (sizes->written[i] == sizes->selected[i] && !sizes->captured) continue;
    TY_TRY(s->backend->fill(s, s->regions[port], 4 * i, sizes->selected[i], 4, 1));
    sizes->written[i] = sizes->selected[i];
  }
  return TY_DONE;
}

static int read_counts(ty_session *s) {
  const ty_sizing *sizing = s->sizes->sizing;
  for (size_t i = 0; i < sizing->counts.count; i++) {
    int32_t count;
    TY_TRY(s->backend->download(s, s->regions[TY_SIZING(s, uint64_t, counts)[i]], 0, &count, sizeof count));
    s->sizes->values[sizing->dimensions.count + i] = count;
  }
  ty_evaluate(s);
  for (size_t port = s->plan->inputs; port < s->plan->inputs + sizing->array_outputs; port++)
    s->bytes[port] = ty_shape_port(s, port, 1);
  return TY_DONE;
}

static int run(ty_session *s, void *argument) {
  const running *asked = argument;
  const ty_sizing *sizing = s->sizes->sizing;
  size_t first_output = s->plan->inputs, end = first_output + sizing->array_outputs;
  for (size_t port = 0; port < sizing->array_inputs; port++) {
    if (!s->staged[port] || !ty_port_at(s, port)->used) continue;
    TY_TRY(stage(s, port));
    if (s->bytes[port]) TY_TRY(s->backend->carry(s, port, asked->on_device));
  }
  for (size_t port = first_output; port < end; port++)
    if (s->staged[port]) TY_TRY(stage(s, port));
  for (size_t i = 0; i < sizing->counts.count; i++) TY_TRY(stage(s, TY_SIZING(s, uint64_t, counts)[i]));
  TY_TRY(write_sizes(s));
  TY_TRY(ty_place_state(s));
  if (s->sizes->poisons) TY_TRY(poison_arena(s));

  TY_TRY(asked->work ? asked->work->perform(s, asked->work->argument) : s->backend->run(s));

  if (sizing->counts.count) TY_TRY(read_counts(s));
  for (size_t port = first_output; port < end; port++)
    if (s->staged[port] && s->bytes[port]) TY_TRY(s->backend->carry(s, port, asked->on_device));
  return TY_DONE;
}

/* Replaying a graph repeats the device's work alone, so a run that needs the host's too cannot join one. */
static int check_capture(ty_session *s) {
  const ty_sizing *sizing = s->sizes->sizing;
  int capturing = 0;
  if (s->backend->capturing) TY_TRY(s->backend->capturing(s, &capturing));
  if (!capturing) return TY_DONE;
  s->sizes->captured = 1;
  const char *reason = sizing->states.count   ? "keeps state"
                       : sizing->counts.count ? "has outputs whose size depends on the data"
                       : sizing->flags.count  ? "picks a branch by the value of an input"
                                              : NULL;
  if (!reason) return TY_DONE;
  return ty_fail(TY_UNSUPPORTED, "a model that %s cannot join a CUDA graph; run it outside the capture", reason);
}

int ty_perform_sized(ty_session *s, const void *const *inputs, void *const *outputs, int on_device, const ty_work *work,
                     int advances) {
  const ty_sizing *sizing = s->sizes->sizing;
  if (!s->sizes->has_selection) return ty_fail(TY_BAD_SHAPE, "no shapes are selected; select the inputs' shapes first");
  if ((sizing->array_inputs && !inputs) || (sizing->array_outputs && !outputs))
    return ty_fail(TY_BAD_ARGUMENT, "the list of inputs or of outputs is NULL");
  TY_TRY(check_capture(s));
  for (size_t port = 0; port < sizing->array_inputs; port++) TY_TRY(ty_give(s, port, inputs[port]));
  uint64_t flags = 0;
  for (size_t i = 0; i < sizing->flags.count; i++) {
    unsigned char value;
    TY_TRY(s->backend->peek(s, TY_SIZING(s, uint64_t, flags)[i], on_device, &value));
    flags |= (uint64_t)(value != 0) << i;
  }
  TY_TRY(ty_settle(s, flags));
  for (size_t i = 0; i < sizing->array_outputs; i++) TY_TRY(ty_give(s, s->plan->inputs + i, outputs[i]));
  for (size_t port = 0; port < s->ports; port++) s->staged[port] = is_staged(s, port);
  TY_TRY(s->backend->execute(s, on_device, &(ty_work){run, &(running){work, on_device}}));
  if (advances) ty_advance_state(s);
  return TY_DONE;
}

int ty_poison_unused(ty_session *s) {
  if (!s) return ty_fail(TY_BAD_ARGUMENT, "the context is NULL");
  if (s->sizes) s->sizes->poisons = 1;
  return TY_DONE;
}
