/* A user's program, which calls every function of model.h. It reads two images and writes their scores.
 *
 *   program WEIGHTS < image > scores */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT(condition)                                                             \
  if (!(condition)) {                                                                 \
    fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, model_last_error()); \
    return 1;                                                                         \
  }

int main(int argc, char **argv) {
  EXPECT(argc == 2 && MODEL_INPUTS == 1 && MODEL_OUTPUTS == 1 && strlen(model_build_id()) > 0);

  model_context *context;
  model_options options = {.threads = 1, .device = 0, .stream = NULL, .weights = "missing.bin"};
  EXPECT(model_create(&context, &options) == MODEL_ERROR_WEIGHTS && strlen(model_last_error()) > 0);
  options.weights = argv[1];
  EXPECT(model_create(&context, &options) == MODEL_OK);

  int rank = 4;
  int64_t shape[] = {3, 3, 6, 6};
  const int64_t *shapes[] = {shape};
  EXPECT(model_select(context, &rank, shapes) == MODEL_ERROR_SHAPE);
  shape[0] = 2;
  EXPECT(model_select(context, &rank, shapes) == MODEL_OK);

  static float image[2 * 3 * 6 * 6], scores[2 * 10], again[2 * 10];
  model_tensor tensor;
  EXPECT(model_input(context, 1, &tensor) == MODEL_ERROR_ARGUMENT);
  EXPECT(model_input(context, 0, &tensor) == MODEL_OK);
  EXPECT(!strcmp(tensor.name, "image") && !strcmp(tensor.dtype, "float32") && tensor.bytes == sizeof image);
  EXPECT(model_output(context, 0, &tensor) == MODEL_OK);
  EXPECT(tensor.rank == 2 && tensor.shape[0] == 2 && tensor.shape[1] == 10 && tensor.bytes == sizeof scores);

  EXPECT(fread(image, sizeof image, 1, stdin) == 1);
  const void *inputs[] = {image};
  void *outputs[] = {scores}, *later[] = {again};
  EXPECT(model_run(context, inputs, outputs) == MODEL_OK);
  EXPECT(model_enqueue(context, inputs, later) == MODEL_OK && model_wait(context, NULL) == MODEL_OK);
  EXPECT(!memcmp(scores, again, sizeof scores));
  EXPECT(fwrite(scores, sizeof scores, 1, stdout) == 1);
  model_destroy(context);
  return 0;
}
