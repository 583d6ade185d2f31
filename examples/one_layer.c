/* Runs one token through a tiny layer, or through the first layer of the checkpoint that it is given.
 *   cc one_layer.c $(pkg-config --cflags --libs hostmoe) -o one_layer */
#include <hostmoe/hostmoe.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXPERTS = 2, HIDDEN = 64, INTERMEDIATE = 32, WEIGHTS = EXPERTS * HIDDEN * INTERMEDIATE };

static hostmoe_status load_tiny_layer(hostmoe_backend* backend, hostmoe_layer** layer, hostmoe_error* error) {
  static float weights[WEIGHTS];
  for (int i = 0; i < WEIGHTS; ++i) weights[i] = 1.0F / HIDDEN;
  const hostmoe_projection matrices = {
      .size = sizeof matrices, .format = "f32", .data = weights, .data_bytes = sizeof weights};
  const hostmoe_experts experts = {.size = sizeof experts,
                                   .count = EXPERTS,
                                   .hidden_size = HIDDEN,
                                   .intermediate_size = INTERMEDIATE,
                                   .gate = &matrices,
                                   .up = &matrices,
                                   .down = &matrices};
  return hostmoe_layer_load(backend, &experts, NULL, layer, error);
}

static hostmoe_status load_first_layer(hostmoe_backend* backend, const char* path, hostmoe_layer** layer,
                                       hostmoe_error* error) {
  hostmoe_checkpoint* checkpoint = NULL;
  hostmoe_status status = hostmoe_checkpoint_open(path, &checkpoint, error);
  if (status != HOSTMOE_OK) return status;
  size_t count = 0;
  const int32_t* layers = hostmoe_checkpoint_layers(checkpoint, &count);
  status = hostmoe_layer_load_checkpoint(backend, checkpoint, count > 0 ? layers[0] : 0, NULL, NULL, layer, error);
  hostmoe_checkpoint_destroy(checkpoint);
  return status;
}

static hostmoe_status run_one_token(const hostmoe_layer* layer, hostmoe_error* error) {
  const int32_t hidden_size = hostmoe_layer_hidden_size(layer);
  float* state = malloc(hidden_size * sizeof(float));
  if (state == NULL) abort();
  for (int i = 0; i < hidden_size; ++i) state[i] = 1;
  const int32_t ids[] = {0, 1};
  const float weights[] = {0.75F, 0.25F};
  const hostmoe_batch batch = {.size = sizeof batch,
                               .tokens = 1,
                               .top_k = 2,
                               .hidden_states = state,
                               .expert_ids = ids,
                               .router_weights = weights,
                               .output = state};

  hostmoe_future* future = NULL;
  hostmoe_status status = hostmoe_layer_submit(layer, &batch, &future, error);
  /* A runtime would do other work here. */
  if (status == HOSTMOE_OK) status = hostmoe_future_wait(future, error);
  if (status == HOSTMOE_OK) printf("output[0] = %g\n", state[0]);
  free(state);
  return status;
}

int main(int argc, char** argv) {
  hostmoe_error error;
  hostmoe_backend* backend = NULL;
  hostmoe_layer* layer = NULL;
  hostmoe_status status = hostmoe_backend_create(NULL, &backend, &error);
  if (status == HOSTMOE_OK) {
    status = argc > 1 ? load_first_layer(backend, argv[1], &layer, &error) : load_tiny_layer(backend, &layer, &error);
  }
  if (status == HOSTMOE_OK) status = run_one_token(layer, &error);
  if (status != HOSTMOE_OK) fprintf(stderr, "%s\n", error.message);
  hostmoe_layer_destroy(layer);
  hostmoe_backend_destroy(backend);
  return status == HOSTMOE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
