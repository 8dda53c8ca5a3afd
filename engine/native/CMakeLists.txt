# The copy engine without its Python bindings, so that the native tests can link it too.
find_package(Threads REQUIRED)

add_library(tierctl_engine STATIC
  arena.cpp copier.cpp crc32c.cpp crc32c_avx512.cpp crc32c_hardware.cpp
  cuda_context.cpp cuda_device.cpp cuda_driver.cpp check_results.cpp nonfinite.cpp numa.cpp
  owners.cpp planes.cpp)
set_target_properties(tierctl_engine PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(tierctl_engine PUBLIC cxx_std_17)
target_compile_options(tierctl_engine PUBLIC -Wall -Wextra -Werror)
target_include_directories(tierctl_engine PUBLIC .)
target_link_libraries(tierctl_engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Some processors lack the instructions of this kernel; crc32c.cpp checks before calling it.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(crc32c_hardware.cpp PROPERTIES COMPILE_OPTIONS -msse4.2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set_source_files_properties(crc32c_hardware.cpp PROPERTIES COMPILE_OPTIONS -march=armv8-a+crc)
endif()
