#pragma once

#include <vector>

#include "base/kernels.h"

namespace te {

// The tables that this CPU can run, the best last.
std::vector<const Kernels*> supported_kernels();

}  // namespace te
