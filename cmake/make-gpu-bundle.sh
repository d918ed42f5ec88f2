#!/bin/sh
# Usage: make-gpu-bundle.sh JOBS [CMAKE_ARGUMENT...]
# Builds build-gpu/bundle.tar.xz, which `make gpu-check` runs on a machine that compiles nothing.
# The bundle holds only compiled code. Its scripts and MNIST are those of the source tree.
set -eu
cd "$(dirname "$0")/.."
jobs=$1
shift
most_mib=35
tools=.env/build/bin
strip=$tools/x86_64-conda-linux-gnu-strip
deps=build-gpu/deps
build=build-gpu/build
stage=build-gpu/stage
source=build-gpu/wheel-source
bundle=build-gpu/bundle.tar.xz

# A failed build must not leave an older bundle to be mistaken for this one.
rm -rf $bundle $stage $source
cmake/make-environment.sh environment.yml .env/build
cmake/make-environment.sh cmake/gpu-environment.yml .env/gpu

# The compiler must not see .env/build/include, which holds the headers of another LibTorch.
if ! cmp -s environment.yml $deps/environment.yml; then
  rm -rf $deps
  cmake/copy-dependencies.sh .env/build $deps > /dev/null
  cp -RL .env/build/include/hwy $deps/include
  cp -RL .env/build/lib/cmake/hwy $deps/lib/cmake
  cp -P .env/build/lib/libhwy*.so.* $deps/lib
  cp environment.yml $deps
fi
$tools/cmake --preset gpu-bundle "$@"
$tools/cmake --build $build --parallel "$jobs" \
  --target fwdgrad_native mnist_compare paper_figures step_benchmark library_tests

# Usage: copy_libraries FOLDER FILE...
# Gives each copy the name by which programs ask for it.
copy_libraries() {
  folder=$1
  shift
  for library; do
    name=$($tools/x86_64-conda-linux-gnu-objdump -p "$library" | awk '$1 == "SONAME" { print $2 }')
    $strip -o "$folder/$name" "$library"
  done
}

# The bundle has the shape of a build tree, so that its programs find lib/ and share/.
mkdir -p $stage/apps $stage/tests $stage/lib $stage/runtime
for program in apps/mnist_compare apps/paper_figures apps/step_benchmark tests/library_tests; do
  $strip -o $stage/$program $build/$program
done
copy_libraries $stage/lib $build/lib/libfwdgrad.so $deps/lib/libhwy.so.1 $deps/lib/libCatch2*.so.*
copy_libraries $stage/runtime .env/build/lib/libstdc++.so.6 .env/build/lib/libgcc_s.so.1
git describe --always --dirty > $stage/commit 2> /dev/null || echo unknown > $stage/commit

# The wheel is packed from the same build, with CMake turned off.
package=$source/python/fwdgrad
mkdir -p $source/python $source/lib/fwdgrad
cp pyproject.toml README.md LICENSE $source
cp lib/fwdgrad/version.h $source/lib/fwdgrad
cp -R python/fwdgrad $package
cp $build/python/fwdgrad/build.json $build/python/fwdgrad/_native.*.so $package
$strip $package/_native.*.so
copy_libraries $package $build/lib/libfwdgrad.so $deps/lib/libhwy.so.1
for binary in $stage/apps/* $stage/tests/* $stage/lib/libfwdgrad.* $package/libfwdgrad.* \
  $package/_native.*.so; do
  $tools/cmake -DBINARY="$binary" -P cmake/SetSearchPath.cmake
done
.env/gpu/bin/python -m pip wheel --quiet --no-index --no-build-isolation --no-deps \
  -C wheel.cmake=false -C wheel.platlib=true --wheel-dir $stage ./$source

tar --create --xz --file $bundle.part --directory $stage .
kib=$(($(wc -c < $bundle.part) / 1024))
if [ $kib -gt $((most_mib * 1024)) ]; then
  echo "The bundle has $kib KiB, but may have at most $most_mib MiB." >&2
  exit 1
fi
mv $bundle.part $bundle
echo "Wrote $bundle, $kib KiB. Copy it with the source tree, and run: make gpu-check"
