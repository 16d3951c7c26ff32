// AVX-512 F, BW, DQ and VL: Intel's Skylake for servers.
#pragma once
#include "isa/shared/x86_512.h"

#include "isa/shared/pair_dot.h"
