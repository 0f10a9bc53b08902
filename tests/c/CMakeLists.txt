find_library(CMOCKA cmocka REQUIRED)

add_library(harness OBJECT harness.c cases.c)
target_link_libraries(harness PUBLIC covey_objects ${CMOCKA})

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE harness covey_objects)
  # The harness counts these calls, and makes them fail.
  target_link_options(${name} PRIVATE
    "LINKER:--wrap=calloc,--wrap=malloc,--wrap=aligned_alloc,--wrap=pthread_create")
  add_test(NAME ${name} COMMAND ${name})
endforeach()
