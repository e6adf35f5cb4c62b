cmake_minimum_required(VERSION 3.24)
project(gputrain VERSION 0.2.0 DESCRIPTION "Data-parallel training on shared GPUs" LANGUAGES C CXX)

option(GPUTRAIN_WITH_TORCH "Build the library and the trainer, not the launcher alone" ON)
option(GPUTRAIN_WITH_MPI "Build the mpi back end, which CPU ranks on several nodes need" ON)
option(GPUTRAIN_TESTS "Build the tests, examples and benchmarks" OFF)
option(GPUTRAIN_WERROR "Treat warnings as errors" OFF)
set(GPUTRAIN_TOOL_FOLDER "" CACHE PATH "Where rsync, rclone and curl are looked for before PATH")
set(GPUTRAIN_SANITIZE "" CACHE STRING "Value for -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The build tree has the layout of an install, so the launcher finds its files the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib $ORIGIN/../dependencies/lib) # the second is from create-dependencies
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)

include(dependencies)
# The link path leaves out what lies inside the project's folder, as a venv's LibTorch often does.
list(APPEND CMAKE_INSTALL_RPATH ${LibTorch_LIBRARY_DIR})
include(parts)
add_subdirectory(lib)
add_subdirectory(apps)
include(install)

if(GPUTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
