/* A program of the first release: it is compiled against that release's header, in released/, and never changes. It
 * uses every struct, and each ends right before a page that cannot be read. */
#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for MAP_ANONYMOUS */
#include <hostmoe/hostmoe.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kWidth = 32, kExperts = 2 };

static hostmoe_error error;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "failed: %s (%s)\n", what, error.message);
  abort();
}

/* Zeroed, and with its size set. */
static void* guarded_struct(size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED && mprotect(memory + page, page, PROT_NONE) == 0, "a guard page");
  size_t* start = (size_t*)(memory + page - size);
  *start = size;
  return start;
}

static int note_progress(void* context, int32_t done, int32_t total) {
  *(int*)context = done == total;
  return 0;
}

int main(void) {
  static float weights[kExperts * kWidth * kWidth];
  static float bias[kExperts * kWidth];
  float states[kWidth];
  float output[kWidth];
  for (int i = 0; i < kExperts * kWidth * kWidth; ++i) weights[i] = 1.0F / kWidth;
  for (int i = 0; i < kExperts * kWidth; ++i) bias[i] = 1;
  for (int i = 0; i < kWidth; ++i) states[i] = 2;

  hostmoe_backend_options* backend_options = guarded_struct(sizeof *backend_options);
  backend_options->threads = 1;
  hostmoe_backend* backend = NULL;
  require(hostmoe_backend_create(backend_options, &backend, &error) == HOSTMOE_OK, "creating a backend");

  hostmoe_projection* projection = guarded_struct(sizeof *projection);
  projection->format = "f32";
  projection->data = weights;
  projection->data_bytes = sizeof weights;
  projection->bias = bias;
  projection->bias_count = sizeof bias / sizeof *bias;
  hostmoe_activation* activation = guarded_struct(sizeof *activation);
  activation->kind = HOSTMOE_RELU2;
  hostmoe_experts* experts = guarded_struct(sizeof *experts);
  experts->count = kExperts;
  experts->hidden_size = experts->intermediate_size = kWidth;
  experts->up = experts->down = projection;
  experts->activation = activation;
  int finished = 0;
  hostmoe_layer_options* layer_options = guarded_struct(sizeof *layer_options);
  layer_options->progress = note_progress;
  layer_options->progress_context = &finished;
  hostmoe_layer* layer = NULL;
  require(hostmoe_layer_load(backend, experts, layer_options, &layer, &error) == HOSTMOE_OK, "loading a layer");
  require(finished, "the last field of the layer's options");

  const int32_t ids[] = {0, 1};
  const float router_weights[] = {0.5F, 4};
  const uint8_t skipped[kExperts] = {0, 1};
  hostmoe_batch* batch = guarded_struct(sizeof *batch);
  batch->tokens = 1;
  batch->top_k = 2;
  batch->hidden_states = states;
  batch->expert_ids = ids;
  batch->router_weights = router_weights;
  batch->output = output;
  batch->skipped_experts = skipped;
  require(hostmoe_layer_forward(layer, batch, &error) == HOSTMOE_OK, "a call");
  /* Up gives 2 + 1, the activation squares it, down adds 1, and only the first expert counts, by half. */
  for (int i = 0; i < kWidth; ++i) require(output[i] == 5, "the output");

  batch->size -= sizeof(void*);
  require(hostmoe_layer_forward(layer, batch, &error) != HOSTMOE_OK, "refusing a struct that no release had");
  hostmoe_layer_destroy(layer);
  hostmoe_backend_destroy(backend);
  return 0;
}
