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

#include "attention.h"
#include "linear.h"
#include "logits.h"
#include "rowwise.h"
#include "sample.h"

namespace shoal::SHOAL_ISA {

constexpr Op kOps[] = {
    op<pack<BFloat16>>("pack_bfloat16"),
    op<pack<Float16>>("pack_float16"),
    op<pack<Float32>>("pack_float32"),
    op<embed<BFloat16>>("embed_bfloat16"),
    op<embed<Float16>>("embed_float16"),
    op<embed<Float32>>("embed_float32"),
    op<linear<BFloat16>>("linear_bfloat16"),
    op<linear<Float16>>("linear_float16"),
    op<linear<Float32>>("linear_float32"),
    op<add_rms_norm>("add_rms_norm"),
    op<rope_and_store>("rope_and_store"),
    op<attention>("attention"),
    op<swiglu>("swiglu"),
    op<log_softmax>("log_softmax"),
    op<top_k>("top_k"),
    op<penalise>("penalise"),
    op<sample>("sample"),
};

extern const OpTable table{SHOAL_STRING(SHOAL_ISA), kPairColumns, kOps, std::size(kOps)};

}  // namespace shoal::SHOAL_ISA

#if defined(__clang__) && defined(__x86_64__)
#pragma clang attribute pop
#endif
