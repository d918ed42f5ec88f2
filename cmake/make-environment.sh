#!/bin/sh
# Usage: make-environment.sh FILE FOLDER
# Creates the conda environment that FILE describes in FOLDER, unless it is already there.
set -eu
file=$1
folder=$2

cmp -s "$file" "$folder/environment.yml" && exit

tool=$(command -v micromamba || command -v mamba || command -v conda || echo "${MAMBA_EXE:-${CONDA_EXE:-}}")
if [ -z "$tool" ]; then
  echo "fwdgrad needs micromamba, mamba or conda on PATH to install its dependencies." \
    "Install one (micromamba is a single file), or name a LibTorch or PyTorch 2.10 or later" \
    "that you have: make TORCH=/path/to/libtorch. See docs/getting-started.md." >&2
  exit 1
fi

echo "Creating $folder from $file with $tool"
rm -rf "$folder"
CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
  "$tool" env create --quiet --prefix "$PWD/$folder" --file "$file"
cp "$file" "$folder/environment.yml"
