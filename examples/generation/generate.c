/* Greedy generation in C, with the artifact that generate.py describes. It reads and prints token ids.
 *
 *     cc examples/generation/generate.c -Ibuild -Lbuild -lmodel -Wl,-rpath,"$PWD/build" -o generate
 *     ./generate 6403 1980 253 655 28
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { NEW_TOKENS = 64, MOST = 1024 };

static void check(int status) {
  if (status != MODEL_OK) {
    fprintf(stderr, "%s\n", model_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  static int64_t tokens[MOST], ones[MOST], positions[MOST];
  int64_t seen = 0, length = argc - 1;
  if (length < 1 || length + NEW_TOKENS > MOST) return fprintf(stderr, "Give 1 to %d ids.\n", MOST - NEW_TOKENS), 2;
  for (int i = 0; i < MOST; i++) tokens[i] = i < length ? atoll(argv[i + 1]) : 0, ones[i] = 1, positions[i] = i;

  model_context *context;
  check(model_create(&context, NULL));
  float *logits = NULL;
  for (int step = 0; step < NEW_TOKENS; step++) {
    /* input_ids, attention_mask and position_ids, in the order of model.h */
    const int64_t fresh[] = {1, length - seen}, whole[] = {1, length};
    check(model_select(context, (const int[]){2, 2, 2}, (const int64_t *const[]){fresh, whole, fresh}));
    model_tensor output;
    check(model_output(context, 0, &output));
    if (!logits && !(logits = malloc(output.bytes))) return 1; /* the prompt's are the largest */
    check(model_run(context, (const void *const[]){tokens + seen, ones, positions + seen}, (void *const[]){logits}));

    const float *last = logits + (output.shape[1] - 1) * output.shape[2];
    int64_t best = 0;
    for (int64_t i = 1; i < output.shape[2]; i++) best = last[i] > last[best] ? i : best;
    printf("%lld\n", (long long)best);
    seen = length;
    tokens[length++] = best;
  }
  free(logits);
  model_destroy(context);
  return 0;
}
