# Compiles a graph to mlp_block.vmfb as part of a C or C++ build.
cmake_minimum_required(VERSION 3.21)
project(example LANGUAGES NONE)

add_subdirectory(../.. fxkiln)
fxkiln_add_module(mlp_block SOURCE ../mlp_block.txt TARGET cpu)
