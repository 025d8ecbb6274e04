/* The plan: the tables that describe a model, in one block of memory. Every field is 64 bits wide, and a reference is
 * an offset from the block's start. Tuneyard's link/plan.py writes it. */
#ifndef TUNEYARD_PLAN_H
#define TUNEYARD_PLAN_H

#include <stdint.h>

#define TY_AT(plan, type, offset) ((const type *)((const char *)(plan) + (offset)))
#define TY_TEXT(plan, offset) TY_AT(plan, char, offset)
#define TY_ITEMS(plan, type, list) TY_AT(plan, type, (list).offset)

enum { TY_KIND_CPU, TY_KIND_CUDA, TY_KIND_OPENCL };

typedef struct {
  uint64_t offset, count;
} ty_list;

/* The regions of memory are the ports, the arena's pieces and the weights' pieces, in that order. The ports are the
 * caller's arrays: the inputs, then the outputs. */
typedef struct {
  uint64_t region, offset, bytes;
} ty_place;

/* The part of the arena or of the weights that one allocation holds. */
typedef struct {
  uint64_t offset, bytes;
} ty_piece;

typedef struct {
  uint64_t name, dtype, element_bytes, bytes;
  uint64_t used; /* some kernel takes it */
  ty_list shape; /* int64_t */
} ty_port;

/* A descriptor for Hopper's tensor copy engine, over one of a function's arguments. */
typedef struct {
  uint64_t argument, offset, data_type, swizzle, rank, im2col, dims[5], strides[5], box[5], steps[5];
  int64_t lower[3], upper[3]; /* im2col: the corners of what it walks over, from the first and the last pixel */
} ty_tensor_map;

typedef struct {
  uint64_t module, symbol, tasks, shared_bytes, grid[3], block[3];
  uint64_t waits;      /* it waits for the previous kernel itself, so it may start early */
  ty_list tensor_maps; /* ty_tensor_map */
} ty_function;

typedef struct {
  uint64_t function;
  ty_list arguments; /* ty_place */
} ty_step;

/* Some steps in a row, such as those of one kernel call. */
typedef struct {
  uint64_t first, end;
} ty_span;

/* The model at one set of input shapes. */
typedef struct {
  uint64_t summary; /* its input shapes, as text */
  ty_list ports, steps;
  ty_list calls; /* ty_span */
} ty_variant;

typedef struct {
  uint64_t name, leaf, subleaf, reg, bit;
} ty_feature;

typedef struct {
  uint64_t kind, target_name, sm, threads, inputs, outputs;
  uint64_t arena_bytes, scratch_bytes, most_arguments, most_tensor_maps;
  uint64_t weights_bytes, weights_crc, weights_digest[4];
  ty_list arena_pieces, weight_pieces; /* ty_piece */
  ty_list features; /* ty_feature */
  ty_list modules;  /* ty_list of bytes: a cubin or OpenCL source */
  ty_list functions, variants;
} ty_plan;

#endif
