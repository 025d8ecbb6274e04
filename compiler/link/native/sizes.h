/* What a session keeps when its plan has run-time sizes. sizes.c picks a rung, state.c keeps the state, and staging.c
 * makes a run of them. */
#ifndef TUNEYARD_SIZES_H
#define TUNEYARD_SIZES_H

#include "runtime.h"

enum { TY_POISON_BYTE = 0xff }; /* NaN in each float type */

typedef struct {
  void *now, *spare; /* a run that does not work in place writes the spare, and then they swap */
  int started;       /* otherwise it stands for zeros, whatever its memory holds */
} ty_held;

struct ty_sizes {
  const ty_sizing *sizing;
  const int64_t **tried; /* each input's shape while a rung is sought; NULL for state that has not started */
  int64_t *values;       /* of the terms, for the shapes last tried */
  int64_t *selected;     /* each dimension at the selected shapes */
  int64_t *written;      /* each dimension as the kernels' copy has it, or -1 */
  int64_t *shapes;       /* most_rank extents for each port */
  size_t *room;          /* for each port, the bytes that the caller was told to have */
  ty_held *states;
  int has_selection, poisons;
  int captured; /* a graph of the caller's may write the kernels' copy of the sizes at any time */
  int *ranks;
};

#define TY_SIZING(s, type, list) TY_ITEMS((s)->plan, type, (s)->sizes->sizing->list)

static inline int64_t *ty_shape_at(const ty_session *s, size_t port) {
  return s->sizes->shapes + port * s->sizes->sizing->most_rank;
}

static inline const ty_rung *ty_rung_of(const ty_session *s, const ty_variant *variant) {
  return TY_SIZING(s, ty_rung, rungs) + (variant - TY_ITEMS(s->plan, ty_variant, s->plan->variants));
}

/* Selects the rung of the next run, given a bit for each flag, and describes the outputs as it will make them. */
int ty_settle(ty_session *, uint64_t flags);

/* Works out the terms, once the dimensions and perhaps the counts are in `values`. */
void ty_evaluate(ty_session *);

/* Describes a port by its extents in the selected rung, and returns its bytes. Until the counts are known, an axis
 * that depends on one has its capacity. */
size_t ty_shape_port(ty_session *, size_t port, int counts_known);
int ty_is_counted(const ty_session *, size_t port);

/* Gives the state's ports their memory for a run, and afterwards makes its outputs the next inputs. */
int ty_place_state(ty_session *);
void ty_advance_state(ty_session *);
void ty_shape_fresh_state(ty_session *);

#endif
