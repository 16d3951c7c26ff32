// AVX2, FMA and F16C: Intel's processors since Haswell, and AMD's Zen.
#pragma once
#include "isa/shared/x86_256.h"

#include "isa/shared/pair_dot.h"
