cmake_minimum_required(VERSION 3.18)
project(tierctl LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(engine/native)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS engine/native/bindings.cpp)
target_link_libraries(_native PRIVATE tierctl_engine)
install(TARGETS _native LIBRARY DESTINATION tierctl)
