// Which of the compiled kernels this processor can run.
#pragma once

#include <vector>

#include "op.h"

namespace shoal {

struct InstructionSet {
  const char* name;
  const OpTable* table;
  bool has_matrix_unit = false;  // if not, the table's kernels from planes.h must not be called
  bool has_spare_adders = false;  // whether those from winograd.h are there, and are faster
};

// Best first.
std::vector<InstructionSet> instruction_sets();

}  // namespace shoal
