#!/bin/sh
# Builds ./generate in the current folder.
#
#     build.sh TORCH
#
# TORCH holds include/ and lib/. It is an unpacked libtorch, or the folder of the torch package:
#
#     build.sh "$(python -c 'import torch; print(torch.__path__[0])')"
set -eu
torch=$(cd "${1:?give the folder of libtorch}" && pwd)
${CXX:-c++} -std=c++20 "$(dirname "$0")/generate.cpp" -o generate -I"$torch/include" \
    -L"$torch/lib" -Wl,-rpath,"$torch/lib" -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10
