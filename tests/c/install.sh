#!/bin/sh
# Usage: install.sh BUILD
# Installs that build, moves it, and builds the example against it with pkg-config and with CMake.
set -eux
example=$(realpath "$(dirname "$0")/../../examples/fleet.c")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"

cmake --install "$1" --prefix first
mv first prefix
test -s prefix/share/man/man1/covey.1
test -s prefix/share/bash-completion/completions/covey

PKG_CONFIG_PATH=$(dirname "$(find "$PWD/prefix" -name covey.pc)")
export PKG_CONFIG_PATH
test "$(prefix/bin/covey --version)" = "covey $(pkg-config --modversion covey)"
# shellcheck disable=SC2046 # they are several words
cc "$example" $(pkg-config --cflags --libs covey) -lm -o fleet
LD_LIBRARY_PATH=$(pkg-config --variable=libdir covey) ./fleet

cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.18)
project(user C)
find_package(covey 0.2 REQUIRED)
add_executable(fleet "$example")
target_link_libraries(fleet PRIVATE covey::covey m)
END
cmake -S . -B build -DCMAKE_PREFIX_PATH="$PWD/prefix"
cmake --build build
build/fleet
