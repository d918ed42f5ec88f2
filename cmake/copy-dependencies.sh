#!/bin/sh
# Usage: copy-dependencies.sh ENVIRONMENT FOLDER
# Copies what a build needs besides a compiler and LibTorch from a conda environment to FOLDER.
set -eu
environment=$1
folder=$2

mkdir -p "$folder/include" "$folder/lib/cmake"
for headers in CLI catch2 fmt indicators nlohmann spdlog toml++ zconf.h zlib.h; do
  cp -RL "$environment/include/$headers" "$folder/include"
done
cp -L "$environment"/lib/libz.a "$environment"/lib/libCatch2*.so.* "$folder/lib"
cp -RL "$environment/lib/cmake/Catch2" "$folder/lib/cmake"
# Catch2 needs the C++ runtime that it was built for, which may be newer than the other machine's.
"$environment/bin/x86_64-conda-linux-gnu-strip" -o "$folder/lib/libstdc++.so.6" \
  "$environment/lib/libstdc++.so.6"
echo 'INPUT(libstdc++.so.6)' > "$folder/lib/libstdc++.so"
echo "Filled $folder. Take it along, and build with: make TORCH=/path/to/torch DEPS=$folder"
