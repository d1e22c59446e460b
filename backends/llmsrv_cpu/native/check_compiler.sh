#!/bin/sh
# Fails, with the command that installs one, unless there is a C++20 compiler. make, pip and CMake run it first.

has() { command -v "$1" >/dev/null 2>&1; }

# CXX may have flags after the compiler's name.
works() { printf '#include <concepts>\n' | $1 -std=c++20 -fsyntax-only -x c++ - >/dev/null 2>&1; }

if [ -n "$CXX" ]; then
  works "$CXX" && exit
else
  for compiler in c++ g++ clang++; do works $compiler && exit; done
fi

if [ -d /System/Library ]; then install="xcode-select --install"
elif has apt-get; then install="sudo apt-get install g++"
elif has dnf; then install="sudo dnf install gcc-c++"
elif has zypper; then install="sudo zypper install gcc-c++"
elif has pacman; then install="sudo pacman -S gcc"
elif has apk; then install="sudo apk add g++"
else install="sudo apt-get install g++    (or your system's package of GCC or Clang)"
fi

echo "Building llmsrv needs a C++20 compiler, and ${CXX:-c++} is missing or too old. Install one with:"
echo "    $install"
echo "Or name one in CXX, or install a wheel of llmsrv, which needs no compiler."
exit 1
