// Compiled once for each instruction set, with SHOAL_ISA set to the name of a header in isa/.
//
// The instruction set is switched on by a pragma, after the standard headers, and not by a compiler
// flag. Under a flag, the linker could pick an AVX-512 copy of std::vector for every caller.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <vector>

#include "channel.h"
#include "op.h"

#define SHOAL_QUOTE(...) #__VA_ARGS__
#define SHOAL_STRING(...) SHOAL_QUOTE(__VA_ARGS__)
#ifdef __clang__
#define SHOAL_BEGIN_TARGET(features) \
  _Pragma(SHOAL_QUOTE(clang attribute push(__attribute__((target(features))), apply_to = function)))
#else
#define SHOAL_BEGIN_TARGET(features) _Pragma(SHOAL_QUOTE(GCC target(features)))
#endif

// clang-format off
#include SHOAL_STRING(isa/SHOAL_ISA.h)
// clang-format on

#include "activations.h"
#include "attention.h"
#include "blocked.h"
#include "bytes.h"
#include "collectives.h"
#include "encoder_attention.h"
#include "experts.h"
#include "fp8.h"
#include "gguf.h"
#include "indexer.h"
#include "integer_attention.h"
#include "integers.h"
#include "latent.h"
#include "linear.h"
#include "logits.h"
#include "lora.h"
#include "norm.h"
#include "packing.h"
#include "recurrent.h"
#include "sample.h"
#include "sparse.h"
#include "streams.h"
#ifdef SHOAL_HAS_MATRIX_UNIT
#include "planes.h"
#endif
#ifdef SHOAL_HAS_WINOGRAD
#include "winograd.h"
#endif

namespace shoal::SHOAL_ISA {

#define SHOAL_FOR_EACH_CACHE(kernel)                                         \
  op<kernel<uint16_t>>(#kernel "_fp16"), op<kernel<uint8_t>>(#kernel "_fp8"), \
      op<kernel<int8_t>>(#kernel "_int8")

#define SHOAL_FOR_GGUF(Type, name)                                              \
  op<pack_gguf<Type>>("pack_" name), op<embed_gguf<Type>>("embed_" name),       \
      op<round_for_gguf<Type>>("round_for_" name), op<linear_gguf<Type>>("linear_" name)

constexpr Op kOps[] = {
    op<pack_values<float>>("pack_float32"),
    op<pack_fp8>("pack_fp8"),
    op<round_and_pack<Int16>>("pack_int16"),
    op<round_and_pack<Float12>>("pack_float12"),
    op<pack_codes<Int8>>("pack_int8"),
    op<pack_codes<Int4>>("pack_int4"),
    op<pack_codes<W8A8>>("pack_w8a8"),
    op<pack_codes<Fp4<false>>>("pack_mxfp4"),
    op<pack_codes<Fp4<true>>>("pack_nvfp4"),
    op<embed_floats>("embed_float32"),
    op<embed_integers<Int16>>("embed_int16"),
    op<embed_integers<Float12>>("embed_float12"),
    op<embed_integers<Int8>>("embed_int8"),
    op<linear_floats>("linear_float32"),
    op<linear_fp8>("linear_fp8"),
    op<linear_integers<Int16>>("linear_int16"),
    op<linear_integers<Float12>>("linear_float12"),
    op<linear_integers<Int8>>("linear_int8"),
    op<linear_integers<Int4>>("linear_int4"),
    op<linear_integers<W8A8>>("linear_w8a8"),
    op<linear_integers<Fp4<false>>>("linear_mxfp4"),
    op<linear_integers<Fp4<true>>>("linear_nvfp4"),
    op<linear_blocked<Int16>>("linear_int16_blocked"),
    op<linear_blocked<Float12>>("linear_float12_blocked"),
    op<linear_blocked<Int8>>("linear_int8_blocked"),
    op<linear_blocked<Int4>>("linear_int4_blocked"),
    op<pack_codes<Int4Quads<uint32_t>>>("pack_int4_bytes"),
    op<pack_codes<Int4Quads<uint16_t>>>("pack_int4_bytes_short"),
    op<linear_bytes<Int4Quads<uint32_t>>>("linear_int4_bytes"),
    op<linear_bytes<Int4Quads<uint16_t>>>("linear_int4_bytes_short"),
#ifdef SHOAL_QUAD_OFFSET
    op<pack_codes<Int8Quads>>("pack_int8_bytes"),
    op<embed_integers<Int8Quads>>("embed_int8_bytes"),
    op<linear_bytes<Int8Quads>>("linear_int8_bytes"),
#endif
#ifdef SHOAL_HAS_MATRIX_UNIT
    op<linear_planes<Int16>>("linear_int16_planes"),
    op<linear_planes<Float12>>("linear_float12_planes"),
#endif
#ifdef SHOAL_HAS_WINOGRAD
    op<linear_blocked<Int16, WinogradProduct>>("linear_int16_winograd"),
    op<linear_blocked<Float12, WinogradProduct>>("linear_float12_winograd"),
    op<linear_blocked<Int8, WinogradProduct>>("linear_int8_winograd"),
    op<linear_blocked<Int4, WinogradProduct>>("linear_int4_winograd"),
#endif
    SHOAL_FOR_GGUF(Q4_0, "q4_0"),
    SHOAL_FOR_GGUF(Q4_1, "q4_1"),
    SHOAL_FOR_GGUF(Q5_0, "q5_0"),
    SHOAL_FOR_GGUF(Q5_1, "q5_1"),
    SHOAL_FOR_GGUF(Q8_0, "q8_0"),
    SHOAL_FOR_GGUF(Q4_K, "q4_k"),
    SHOAL_FOR_GGUF(Q5_K, "q5_k"),
    SHOAL_FOR_GGUF(Q6_K, "q6_k"),
    op<round_to_byte_blocks<true>>("round_for_int4_bytes"),
    op<round_to_byte_blocks<false>>("round_for_int8_bytes"),
    op<round_to_int16>("round_to_int16"),
    op<round_to_int8>("round_to_int8"),
    op<reorder>("reorder"),
    op<add_lora<float>>("add_lora_float32"),
    op<add_lora<uint16_t>>("add_lora_fp16"),
    op<add_rms_norm>("add_rms_norm"),
    op<add_layer_norm>("add_layer_norm"),
    op<encoder_attention>("encoder_attention"),
    SHOAL_FOR_EACH_CACHE(rotate_and_store),
    SHOAL_FOR_EACH_CACHE(attention),
    op<rotate_and_store<int16_t>>("rotate_and_store_int16"),
    op<attention<int16_t>>("attention_int16"),
    SHOAL_FOR_EACH_CACHE(store_latent),
    SHOAL_FOR_EACH_CACHE(latent_attention),
    op<store_index_keys>("store_index_keys"),
    op<select_blocks>("select_blocks"),
    op<rotate_heads>("rotate"),
    op<store_rows>("store_rows"),
    op<select_rows>("select_rows"),
    SHOAL_FOR_EACH_CACHE(sparse_attention),
    op<compress>("compress"),
    op<collapse_streams>("collapse_streams"),
    op<expand_streams>("expand_streams"),
    op<short_conv>("short_conv"),
    op<hash_ngrams>("hash_ngrams"),
    op<scan<true>>("delta_rule"),
    op<scan<false>>("selective_scan"),
    op<route>("route"),
    op<route_by_token>("route_by_token"),
    op<tally>("tally"),
    op<look_up>("look_up"),
    op<dispatch>("dispatch"),
    op<combine>("combine"),
    op<gated<silu>>("swiglu"),
    op<gated<gelu>>("geglu"),
    op<clamped_swiglu>("clamped_swiglu"),
    op<limited_swiglu>("limited_swiglu"),
    op<activate>("activate"),
    op<log_softmax>("log_softmax"),
    op<top_k>("top_k"),
    op<penalise>("penalise"),
    op<sample>("sample"),
    op<post>("post"),
    op<all_reduce>("all_reduce"),
    op<join>("join"),
    op<broadcast>("broadcast"),
    op<receive_tokens>("receive_tokens"),
    op<send_results>("send_results"),
    op<receive_results>("receive_results"),
};

extern const OpTable table{kPairColumns, sizeof(NarrowActivation) == 1, kOps, std::size(kOps)};

}  // namespace shoal::SHOAL_ISA

#if defined(__clang__) && (defined(__x86_64__) || defined(SHOAL_QUAD_OFFSET))
#pragma clang attribute pop
#endif
