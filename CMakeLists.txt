cmake_minimum_required(VERSION 3.18)
project(covey VERSION 0.2.0 LANGUAGES C)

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
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_C_COMPILER_VERSION VERSION_LESS 11)
  # These versions warn of nested designated initializers that are correct.
  add_compile_options(-Wno-missing-field-initializers)
  # They also tune for Sandy Bridge, and would load and store each AVX vector in two halves.
  set(whole_vectors -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
endif()
add_compile_definitions(_GNU_SOURCE COVEY_PROJECT_VERSION="${PROJECT_VERSION}")
if(COVEY_DEVELOP)
  # Line numbers only, which build a quarter faster. CMAKE_BUILD_TYPE=Debug gives variables too.
  add_compile_options(-Werror $<$<CONFIG:Release>:-g1>)
endif()
if(COVEY_SANITIZE)
  add_compile_options(-fsanitize=${COVEY_SANITIZE} -fno-sanitize-recover=all -O1)
  add_link_options(-fsanitize=${COVEY_SANITIZE})
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/((cli|jobs|population|report|support)/([a-z_]+/)?[a-z_]+|fleet/spread)\\.c$")
set(simd src/cpu/simd)
set_property(SOURCE ${simd}/avx2.c PROPERTY COMPILE_OPTIONS -mavx2 -mfma ${whole_vectors})
set_property(SOURCE ${simd}/avx512.c PROPERTY COMPILE_OPTIONS -mavx512f -mavx512dq -mfma)
if(COVEY_SANITIZE MATCHES fuzzer)
  # No parser reaches the kernels, and clang takes a quarter of an hour to instrument them.
  set_property(SOURCE ${simd}/avx2.c ${simd}/avx512.c ${simd}/neon.c ${simd}/portable.c
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all -O0)
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(FILTER sources EXCLUDE REGEX "/avx(2|512)\\.c$")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(FILTER sources EXCLUDE REGEX "/neon\\.c$")
endif()

include(src/gpu/embed.cmake)

# The tests link these objects, to reach what the shared library hides.
add_library(covey_objects OBJECT ${sources} ${kernel_text})
target_include_directories(covey_objects PUBLIC include src)
target_link_libraries(covey_objects PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})

# For `covey doctor`, which takes only the objects that the command does not have already.
add_library(covey_archive STATIC $<TARGET_OBJECTS:covey_objects>)

add_library(covey SHARED)
target_link_libraries(covey PRIVATE covey_objects)
target_include_directories(covey PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
add_library(covey::covey ALIAS covey)

# Static where possible, so that the command needs only libc.
find_path(SQLITE_HEADERS sqlite3.h)
find_library(SQLITE NAMES libsqlite3.a sqlite3)
find_path(PCRE2_HEADERS pcre2.h)
find_library(PCRE2 NAMES libpcre2-8.a pcre2-8)
find_path(JSON_C_HEADERS json-c/json.h)
find_library(JSON_C NAMES libjson-c.a json-c)
string(CONCAT advice "SQLite, PCRE2 and json-c: libsqlite3-dev, libpcre2-dev and libjson-c-dev, "
  "or sqlite-devel, pcre2-devel and json-c-devel")
if(SQLITE AND PCRE2 AND JSON_C)
  add_subdirectory(src/jobs)
  add_subdirectory(src/cli)
  set(command covey_command)
elseif(SKBUILD OR (COVEY_DEVELOP AND NOT CMAKE_CROSSCOMPILING))
  message(FATAL_ERROR "covey needs ${advice}")
else()
  message(WARNING "Building only the library, since the covey command needs ${advice}")
endif()

add_subdirectory(packaging)

if(COVEY_DEVELOP)
  enable_testing()
  foreach(name fleet gan)
    add_executable(${name}_example examples/${name}.c)
    target_link_libraries(${name}_example PRIVATE covey m)
    if(NOT CMAKE_CROSSCOMPILING)
      add_test(NAME ${name}_example COMMAND ${name}_example)
    endif()
  endforeach()
  add_subdirectory(tests/c)
endif()
