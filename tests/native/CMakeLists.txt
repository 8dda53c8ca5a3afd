# The C++ tests of the copy engine, and the stand-in for the CUDA driver.
# tests/support/native.py builds them.
cmake_minimum_required(VERSION 3.18)
project(tierctl_native_tests LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(../../engine/native engine)

add_library(stand_in SHARED stand_in/driver.cpp stand_in/machine.cpp)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON)
target_compile_features(stand_in PRIVATE cxx_std_17)
target_compile_options(stand_in PRIVATE -Wall -Wextra -Werror)
target_link_libraries(stand_in PRIVATE Threads::Threads)
target_link_options(stand_in PRIVATE -Wl,-Bsymbolic)

find_path(CUDA_H_FOLDER cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_H_FOLDER)
  target_include_directories(stand_in SYSTEM PUBLIC ${CUDA_H_FOLDER})
endif()

# One translation unit, since parsing the standard headers takes most of the time.
add_executable(engine_tests main.cpp copier_test.cpp crc32c_test.cpp cuda_test.cpp
  findings_test.cpp)
set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON)
target_link_libraries(engine_tests PRIVATE tierctl_engine stand_in)
