cmake_minimum_required(VERSION 3.18)
project(covey VERSION 0.1.0 LANGUAGES C)

option(COVEY_DEVELOP "Build the C tests and examples, with warnings as errors" OFF)
set(COVEY_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Multiply-adds are fused only where the source says so, which keeps results repeatable.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wpedantic -Wshadow -Wconversion)
add_compile_definitions(_GNU_SOURCE)
if(COVEY_DEVELOP)
  add_compile_options(-Werror -g)
endif()
if(COVEY_SANITIZE)
  add_compile_options(-fsanitize=${COVEY_SANITIZE} -fno-sanitize-recover=all -O1)
  add_link_options(-fsanitize=${COVEY_SANITIZE})
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/(cli|jobs|population)/([a-z_]+/)?[a-z_]+\\.c$")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(src/cpu/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
else()
  list(FILTER sources EXCLUDE REGEX "/avx2\\.c$")
endif()

# The tests link these objects, to reach what the shared library hides.
add_library(covey_objects OBJECT ${sources})
target_include_directories(covey_objects PUBLIC include src)
target_link_libraries(covey_objects PUBLIC Threads::Threads m)

add_library(covey SHARED)
target_link_libraries(covey PRIVATE covey_objects)
target_include_directories(covey PUBLIC include)

add_subdirectory(src/jobs)
add_subdirectory(src/cli)

if(SKBUILD)
  install(TARGETS covey covey_jobs covey_command DESTINATION covey)
  install(TARGETS covey_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  include(GNUInstallDirs)
  set_target_properties(covey PROPERTIES
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS covey covey_command)
  install(FILES include/covey.h TYPE INCLUDE)
endif()

if(COVEY_DEVELOP)
  enable_testing()
  add_executable(fleet_example examples/fleet.c)
  target_link_libraries(fleet_example PRIVATE covey m)
  add_test(NAME example COMMAND fleet_example)
  add_subdirectory(tests/c)
endif()
