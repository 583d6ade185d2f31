/** @file
 * hostmoe's C interface, for C99. A program built against it runs with every later release of the library.
 *
 * Zero is the default of every field. A struct that begins with `size` may gain fields: zero all of it, then set `size`
 * to its sizeof. The library copies what it needs from structs and strings before a call returns.
 * An older library takes a newer struct, unless a field that it lacks is set. Handles may be destroyed in any order.
 * Callbacks run on the thread that made the call, and must return. No exception crosses the interface.
 * The C++ headers beside this one say more about each option. */
#ifndef HOSTMOE_H
#define HOSTMOE_H

#include <stddef.h>
#include <stdint.h>

#include "hostmoe/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

/** Test it against HOSTMOE_OK: a later release may give a failure a more specific status. error.hpp describes the
 * kinds of failure. */
typedef int32_t hostmoe_status;
enum {
  HOSTMOE_OK = 0,
  HOSTMOE_FAILED = 1,    /**< Of none of the kinds below. */
  HOSTMOE_CANCELLED = 2, /**< By a progress callback, hostmoe_future_cancel or hostmoe_backend_shut_down. */
  HOSTMOE_INVALID_ARGUMENT = 3,
  HOSTMOE_BAD_FILE = 4,
  HOSTMOE_UNSUPPORTED = 5,
  HOSTMOE_UNKNOWN_ARCHITECTURE = 6,
  HOSTMOE_OUT_OF_MEMORY = 7,
  HOSTMOE_SHUT_DOWN = 8
};

/** Any call that returns a status takes one, or NULL. A failure fills it in, and sets the handle to be made to NULL. */
typedef struct hostmoe_error {
  char message[2048]; /**< Names the cause, and ends with a zero. */
} hostmoe_error;

/** The library's release, such as "0.1.0". */
HOSTMOE_API const char* hostmoe_version(void);

/* Backends */

/** Owns the workers. Any thread may use any handle, and the functions that destroy one accept NULL. */
typedef struct hostmoe_backend hostmoe_backend;

enum { HOSTMOE_HANDOFF_AUTOMATIC = 0, HOSTMOE_HANDOFF_MEMORY_OPERATIONS = 1, HOSTMOE_HANDOFF_HOST_FUNCTIONS = 2 };
enum { HOSTMOE_NEVER_SPIN = -1 };
enum { HOSTMOE_LOOK_AHEAD_AUTOMATIC = 0, HOSTMOE_LOOK_AHEAD_ON = 1, HOSTMOE_LOOK_AHEAD_OFF = 2 };

/** How a backend is set up. An environment variable may fill in a field that is 0. */
typedef struct hostmoe_backend_options {
  size_t size;
  int32_t threads;     /**< 0 gives HOSTMOE_THREADS, or one for each physical core that is left to the backend. */
  int32_t unpinned;    /**< Lets the scheduler move the workers. */
  const int32_t* cpus; /**< Leaves it only these CPUs, */
  size_t cpu_count;
  const int32_t* nodes; /**< only the CPUs of these NUMA nodes, */
  size_t node_count;
  int32_t rank; /**< and only one of `ranks` disjoint shares of those. */
  int32_t ranks;
  int32_t spin_microseconds; /**< 0 adapts to the gaps between calls. May be HOSTMOE_NEVER_SPIN. */
  int32_t handoff;           /**< A HOSTMOE_HANDOFF_ value, for calls on CUDA streams. */
  const char* isa;           /**< An instruction set such as "avx2", in place of the best. */
  void (*log)(void* context, const char* warning); /**< Gets each warning once, in place of standard error. */
  void* log_context;
  size_t workspace_limit; /**< In bytes; 0 gives 900 MiB. */
  int64_t no_huge_pages;
  int64_t graphs_share_staging; /**< Promises that no two CUDA graphs with its calls run at once on a device. */
  size_t layout_budget;         /**< Optional: the most bytes that the automatic layout spends on speed. */
  int64_t look_ahead;           /**< A HOSTMOE_LOOK_AHEAD_ value. */
} hostmoe_backend_options;

/** `options` may be NULL. */
HOSTMOE_API hostmoe_status hostmoe_backend_create(const hostmoe_backend_options* options, hostmoe_backend** backend,
                                                  hostmoe_error* error);

/** Finishes the calls already submitted. Layers and futures may outlive the backend, but new calls then fail. */
HOSTMOE_API void hostmoe_backend_destroy(hostmoe_backend* backend);

/** Does the same but keeps the handle. With `cancel`, what has been submitted fails instead of finishing. */
HOSTMOE_API hostmoe_status hostmoe_backend_shut_down(hostmoe_backend* backend, int cancel, hostmoe_error* error);

/** The library fills in the fields after `size`. counters.hpp describes them. */
typedef struct hostmoe_counters {
  size_t size;
  uint64_t calls;
  uint64_t tokens;
  uint64_t bytes_read;
  uint64_t queued_ns;
  uint64_t computing_ns;
  uint64_t sleeps;
  uint64_t wake_ups;
  uint64_t look_ahead_calls;
  uint64_t look_ahead_guesses;
  uint64_t look_ahead_hits;
  uint64_t look_ahead_bytes;
  uint64_t look_ahead_pauses;
} hostmoe_counters;

HOSTMOE_API hostmoe_status hostmoe_backend_counters(const hostmoe_backend* backend, hostmoe_counters* counters,
                                                    hostmoe_error* error);

/** Records calls, phases and workers. Stopping hands `receive` the trace, as JSON that Perfetto opens. */
HOSTMOE_API hostmoe_status hostmoe_backend_start_trace(hostmoe_backend* backend, hostmoe_error* error);
HOSTMOE_API hostmoe_status hostmoe_backend_stop_trace(hostmoe_backend* backend,
                                                      void (*receive)(void* context, const char* json), void* context,
                                                      hostmoe_error* error);

/* Checkpoints */

typedef struct hostmoe_checkpoint hostmoe_checkpoint;

/** Reads the headers of a GGUF model or a Hugging Face folder. */
HOSTMOE_API hostmoe_status hostmoe_checkpoint_open(const char* path, hostmoe_checkpoint** checkpoint,
                                                   hostmoe_error* error);

/** Layers that were loaded from it stay valid. */
HOSTMOE_API void hostmoe_checkpoint_destroy(hostmoe_checkpoint* checkpoint);

/** The layers that have routed experts, in ascending order. The array lives as long as the checkpoint. */
HOSTMOE_API const int32_t* hostmoe_checkpoint_layers(const hostmoe_checkpoint* checkpoint, size_t* count);

/** How many experts the model's router picks for a token, or 0 if the files do not say. */
HOSTMOE_API int32_t hostmoe_checkpoint_top_k(const hostmoe_checkpoint* checkpoint);

/** A tensor, or one expert's slice of one, exactly as the file has it. */
typedef struct hostmoe_tensor {
  size_t size;
  const char* name;
  const char* type;     /**< As the container spells it, such as "Q4_K" or "F8_E4M3". */
  const int64_t* shape; /**< Slowest dimension first. */
  size_t dimensions;
  const void* data;
  size_t data_bytes;
} hostmoe_tensor;

/** Hands `receive` each tensor that the files hold for one expert. It is valid until `receive` returns. */
HOSTMOE_API hostmoe_status hostmoe_checkpoint_tensors(const hostmoe_checkpoint* checkpoint, int32_t layer,
                                                      int32_t expert,
                                                      void (*receive)(void* context, const hostmoe_tensor* tensor),
                                                      void* context, hostmoe_error* error);

/* Layers */

typedef struct hostmoe_layer hostmoe_layer;

/** One projection of all experts: a row-major [outputs, inputs] matrix for each. */
typedef struct hostmoe_projection {
  size_t size;
  const char* format; /**< As in weights.hpp: "q4_k", "bf16" and so on. */
  const void* data;
  size_t data_bytes;
  size_t expert_stride; /**< In bytes; 0 if the matrices lie back to back. */
  const float* scales;  /**< Optional, [count] or [count, outputs]. */
  size_t scale_count;
  const float* bias; /**< Optional, [count, outputs]. */
  size_t bias_count;
  size_t row_stride; /**< In bytes; 0 if the rows lie back to back. */
} hostmoe_projection;

/** weights.hpp has the formulas. HOSTMOE_RELU2 and those from HOSTMOE_SILU on have no gate. */
enum {
  HOSTMOE_SWIGLU = 0,
  HOSTMOE_SWIGLU_CAPPED = 1,
  HOSTMOE_SWIGLU_OAI = 2,
  HOSTMOE_GEGLU = 3,
  HOSTMOE_RELU2 = 4,
  HOSTMOE_SITU = 5,
  HOSTMOE_REGLU = 6,
  HOSTMOE_GEGLU_ERF = 7,
  HOSTMOE_SILU = 8,
  HOSTMOE_RELU = 9,
  HOSTMOE_GELU = 10,
  HOSTMOE_GELU_ERF = 11
};

/** What turns an expert's first products into the input of down. */
typedef struct hostmoe_activation {
  size_t size;
  int64_t kind; /**< One of those above. */
  float limit;  /**< 0 means 7 for HOSTMOE_SWIGLU_OAI, and otherwise none. */
  float alpha;  /**< For HOSTMOE_SWIGLU_OAI and HOSTMOE_SITU; 0 means 1.702. */
} hostmoe_activation;

/** What picks a layer's experts. It is used only to guess them a layer early, so no output depends on it. */
typedef struct hostmoe_router {
  size_t size;
  int64_t count;                     /**< Its outputs, of which the first are the experts. */
  const hostmoe_projection* weights; /**< One matrix, [count, hidden_size]. */
  const float* score_bias;           /**< Optional, [count]: it is added to the sigmoid of the product. */
} hostmoe_router;

/** Expert e maps x to down_e(activation(gate_e x, up_e x)). */
typedef struct hostmoe_experts {
  size_t size;
  int32_t count;
  int32_t hidden_size;
  int32_t intermediate_size;
  int32_t router_weight_on_input;       /**< It multiplies an expert's input, as in Llama 4. */
  const hostmoe_projection* gate;       /**< [count, intermediate_size, hidden_size]; NULL without a gate */
  const hostmoe_projection* up;         /**< [count, intermediate_size, hidden_size] */
  const hostmoe_projection* down;       /**< [count, hidden_size, intermediate_size] */
  const hostmoe_activation* activation; /**< NULL is plain SwiGLU. */
  const hostmoe_router* router;         /**< Optional. */
} hostmoe_experts;

enum { HOSTMOE_KERNELS_AUTOMATIC = 0, HOSTMOE_KERNELS_BUILTIN = 1, HOSTMOE_KERNELS_ONEDNN = 2 };
enum {
  HOSTMOE_LAYOUT_AUTOMATIC = 0,
  HOSTMOE_LAYOUT_IN_PLACE = 1,
  HOSTMOE_LAYOUT_WIDENED = 2,
  HOSTMOE_LAYOUT_PACKED = 3
};

/** How a layer is loaded and computed. An environment variable may fill in a field that is 0. */
typedef struct hostmoe_layer_options {
  size_t size;
  int32_t precise; /**< Keeps activations in float. */
  int32_t kernels; /**< A HOSTMOE_KERNELS_ value. */
  int32_t layout;  /**< A HOSTMOE_LAYOUT_ value. In place, a projection's data must outlive the layer and its calls. */
  int32_t quantize_bits;   /**< 8 or 4 rounds float weights. */
  const int32_t* left_out; /**< Experts that live elsewhere. */
  size_t left_out_count;
  int (*progress)(void* context, int32_t done, int32_t total); /**< On the loading thread. Nonzero cancels the load. */
  void* progress_context;
  int64_t no_memory_check;   /**< Loads even a layer that exceeds the free memory. */
  const int32_t* expert_map; /**< Optional: the layer's expert i is the source's expert_map[i]. */
  size_t expert_map_count;
  int64_t model_layers; /**< Optional: how many of this model's layers the program loads. */
} hostmoe_layer_options;

/** Packs weights that are in memory. `options` may be NULL. */
HOSTMOE_API hostmoe_status hostmoe_layer_load(hostmoe_backend* backend, const hostmoe_experts* experts,
                                              const hostmoe_layer_options* options, hostmoe_layer** layer,
                                              hostmoe_error* error);

/** Packs a checkpoint's layer. An `activation` that is not NULL replaces the architecture's, but a limit or alpha of 0
 * comes from the file. */
HOSTMOE_API hostmoe_status hostmoe_layer_load_checkpoint(hostmoe_backend* backend, const hostmoe_checkpoint* checkpoint,
                                                         int32_t index, const hostmoe_activation* activation,
                                                         const hostmoe_layer_options* options, hostmoe_layer** layer,
                                                         hostmoe_error* error);

/** Its futures stay valid. */
HOSTMOE_API void hostmoe_layer_destroy(hostmoe_layer* layer);

/** For a layer in place, starts reading these experts from disk, if they are not in memory. */
HOSTMOE_API hostmoe_status hostmoe_layer_fetch(const hostmoe_layer* layer, const int32_t* experts, size_t count,
                                               hostmoe_error* error);

/** Says which experts the layer's next call will probably use, the likeliest first, so that idle workers read them. */
HOSTMOE_API hostmoe_status hostmoe_layer_expect(const hostmoe_layer* layer, const int32_t* experts, size_t count,
                                                hostmoe_error* error);

/** Leaves these experts out from now on, and frees their memory. It waits for the layer's earlier calls. */
HOSTMOE_API hostmoe_status hostmoe_layer_drop_experts(hostmoe_layer* layer, const int32_t* experts, size_t count,
                                                      hostmoe_error* error);

/** These two take experts that were dropped or left out, from the source that the layer was loaded from. */
HOSTMOE_API hostmoe_status hostmoe_layer_load_experts(hostmoe_layer* layer, const hostmoe_experts* source,
                                                      const int32_t* experts, size_t count, hostmoe_error* error);
HOSTMOE_API hostmoe_status hostmoe_layer_load_checkpoint_experts(hostmoe_layer* layer,
                                                                 const hostmoe_checkpoint* checkpoint, int32_t index,
                                                                 const int32_t* experts, size_t count,
                                                                 hostmoe_error* error);

/** For each expert, how many slots have named it. `count` is the layer's. With `reset`, they count from 0 again. */
HOSTMOE_API hostmoe_status hostmoe_layer_expert_hits(hostmoe_layer* layer, uint64_t* hits, size_t count, int reset,
                                                     hostmoe_error* error);

HOSTMOE_API hostmoe_status hostmoe_layer_counters(const hostmoe_layer* layer, hostmoe_counters* counters,
                                                  hostmoe_error* error);

HOSTMOE_API int32_t hostmoe_layer_expert_count(const hostmoe_layer* layer);
HOSTMOE_API int32_t hostmoe_layer_hidden_size(const hostmoe_layer* layer);

/** Nonzero if the layer applies the router's scale for each expert, which Gemma 4 has. Leave it out of the router
 * weights then. */
HOSTMOE_API int hostmoe_layer_includes_router_scales(const hostmoe_layer* layer);

/** How the layer holds its weights, as a HOSTMOE_LAYOUT_ value. It is the automatic one only if the layer is NULL. */
HOSTMOE_API int32_t hostmoe_layer_layout(const hostmoe_layer* layer);

/* Calls */

/** Element types. 0 is HOSTMOE_I32 for ids, and HOSTMOE_F32 for the other arrays. */
enum { HOSTMOE_F32 = 1, HOSTMOE_BF16 = 2, HOSTMOE_F16 = 3, HOSTMOE_I32 = 4, HOSTMOE_I64 = 5 };

/** output[t] = sum over j of router_weights[t][j] * expert(expert_ids[t][j])(hidden_states[t]), on dense row-major
 * arrays. An id of -1, or equal to the expert count, marks an unused slot. */
typedef struct hostmoe_batch {
  size_t size;
  int64_t tokens;
  int32_t top_k;
  int32_t deferred_experts; /**< Only on a CUDA stream. */
  int32_t hidden_states_type;
  int32_t expert_ids_type;
  int32_t router_weights_type;
  int32_t output_type;
  const void* hidden_states;      /**< [tokens, hidden_size] */
  const void* expert_ids;         /**< [tokens, top_k] */
  const void* router_weights;     /**< [tokens, top_k] */
  void* output;                   /**< [tokens, hidden_size] */
  const uint8_t* skipped_experts; /**< Optional, [expert count]: experts whose byte is not 0 add nothing. */
  int32_t adds_to_output;         /**< The sum is added to what the output holds. */
  int32_t background;             /**< Other calls overtake this one. */
} hostmoe_batch;

/** Returns when the output is written. */
HOSTMOE_API hostmoe_status hostmoe_layer_forward(const hostmoe_layer* layer, const hostmoe_batch* batch,
                                                 hostmoe_error* error);

typedef struct hostmoe_future hostmoe_future;

/** Starts the batch, once the queue has room. Its arrays must stay valid, and its inputs unchanged, until the future is
 * ready. */
HOSTMOE_API hostmoe_status hostmoe_layer_submit(const hostmoe_layer* layer, const hostmoe_batch* batch,
                                                hostmoe_future** future, hostmoe_error* error);

/** Whether hostmoe_future_wait would return at once. */
HOSTMOE_API int hostmoe_future_ready(const hostmoe_future* future);

/** Waits for at most so long, and then returns the same. */
HOSTMOE_API int hostmoe_future_wait_for(const hostmoe_future* future, int64_t nanoseconds);

/** Has the call end as soon as it can, with HOSTMOE_CANCELLED unless it was done by then. It does not wait. */
HOSTMOE_API hostmoe_status hostmoe_future_cancel(const hostmoe_future* future, hostmoe_error* error);

/** Waits for the call, returns its status, and destroys the future. Every future needs exactly one such call. */
HOSTMOE_API hostmoe_status hostmoe_future_wait(hostmoe_future* future, hostmoe_error* error);

/** Puts the batch on a cudaStream_t or CUstream, and returns. Its arrays are device or pinned host memory, and
 * the rules are those of hostmoe::Layer::enqueue. */
HOSTMOE_API hostmoe_status hostmoe_layer_enqueue(const hostmoe_layer* layer, const hostmoe_batch* batch, void* stream,
                                                 hostmoe_error* error);

/** Makes the stream wait for that batch, and returns. If the batch fails, the stream goes on with an output of NaN, and
 * the next call on the backend or its layers fails with the cause. */
HOSTMOE_API hostmoe_status hostmoe_layer_join(const hostmoe_layer* layer, void* stream, hostmoe_error* error);

/** Fails with the cause of a batch that failed on a stream, if no other call has reported it yet. */
HOSTMOE_API hostmoe_status hostmoe_backend_check_streams(const hostmoe_backend* backend, hostmoe_error* error);

/* Reading experts back */

enum { HOSTMOE_GATE = 0, HOSTMOE_UP = 1, HOSTMOE_DOWN = 2 };

/** One matrix of one expert, in the encoding of its checkpoint. matrix_copy.hpp describes the arrays. */
typedef struct hostmoe_matrix_copy {
  size_t size;
  int32_t expert;
  int32_t matrix; /**< HOSTMOE_GATE, HOSTMOE_UP or HOSTMOE_DOWN. */
  int32_t shard;  /**< One of `shards` equal shares of the intermediate size. */
  int32_t shards;
  int64_t scale_type; /**< 0 keeps the checkpoint's. */
  void* codes;        /**< An array that is NULL is not written. */
  size_t codes_bytes;
  void* scales;
  size_t scales_bytes;
  void* zero_points;
  size_t zero_points_bytes;
} hostmoe_matrix_copy;

/** Sets the three sizes to what the arrays must have. */
HOSTMOE_API hostmoe_status hostmoe_layer_copy_bytes(const hostmoe_layer* layer, hostmoe_matrix_copy* copy,
                                                    hostmoe_error* error);

/** Starts writing an array of copies, in the background. Their arrays must stay valid until the future is ready. */
HOSTMOE_API hostmoe_status hostmoe_layer_write_experts(const hostmoe_layer* layer, const hostmoe_matrix_copy* copies,
                                                       size_t count, hostmoe_future** future, hostmoe_error* error);

#ifdef __cplusplus
}
#endif

#endif
