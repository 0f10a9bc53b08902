find_library(CMOCKA cmocka REQUIRED)

file(GLOB cases CONFIGURE_DEPENDS cases/*.c)
add_library(harness OBJECT harness.c ${cases})
target_link_libraries(harness PUBLIC covey_objects ${CMOCKA})
target_include_directories(harness PUBLIC .)
# The harness counts these calls, and makes them fail.
target_link_options(harness PUBLIC
  "LINKER:--wrap=calloc,--wrap=malloc,--wrap=aligned_alloc,--wrap=pthread_create")

file(GLOB_RECURSE tests RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.c)
list(FILTER tests EXCLUDE REGEX "^gpu/")
if(CMAKE_CROSSCOMPILING)
  # Those that depend on the processor.
  set(tests cpu/test_batch.c cpu/test_kernels.c graph/test_ops.c)
endif()
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE harness covey_objects)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
if(CMAKE_CROSSCOMPILING)
  return()
endif()
target_link_libraries(test_gauge PRIVATE command_parts)
target_link_libraries(test_placement PRIVATE command_parts)
target_link_libraries(test_population PRIVATE command_parts)

if(NOT COVEY_SANITIZE)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_BINARY_DIR})
endif()

add_library(fuzz_objects OBJECT fuzz_parsers.c)
target_link_libraries(fuzz_objects PUBLIC command_parts)
if(COVEY_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_parsers)
  target_link_libraries(fuzz_parsers PRIVATE fuzz_objects)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
endif()

# The Python tests build the doubles. This target only tells the linter how.
file(GLOB doubles CONFIGURE_DEPENDS ../doubles/*.c)
file(GLOB nvidia_headers ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/*/include)
add_library(doubles OBJECT EXCLUDE_FROM_ALL ${doubles})
target_include_directories(doubles SYSTEM PRIVATE ${nvidia_headers} ${PROJECT_SOURCE_DIR}/src)

add_subdirectory(gpu)
