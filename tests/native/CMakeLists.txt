# The C++ tests of the copy engine, and the fake CUDA driver.
# tests/support/native.py builds them.
cmake_minimum_required(VERSION 3.18)
project(tierctl_native_tests LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(../../engine/native engine)
# Each target is one translation unit, since parsing the standard headers takes most of the time.
set_target_properties(tierctl_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_library(fake_cuda SHARED fake_cuda/driver.cpp fake_cuda/machine.cpp)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON)
target_compile_features(fake_cuda PRIVATE cxx_std_17)
target_compile_options(fake_cuda PRIVATE -Wall -Wextra -Werror)
target_link_libraries(fake_cuda PRIVATE Threads::Threads)
target_link_options(fake_cuda PRIVATE -Wl,-Bsymbolic)

find_path(CUDA_H_FOLDER cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_H_FOLDER)
  target_include_directories(fake_cuda SYSTEM PUBLIC ${CUDA_H_FOLDER})
endif()


add_executable(engine_tests main.cpp copier_test.cpp crc32c_test.cpp cuda_test.cpp
  check_results_test.cpp)
set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON)
target_link_libraries(engine_tests PRIVATE tierctl_engine fake_cuda)
