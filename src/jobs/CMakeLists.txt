# What both the command and the Python package need: keepers and populations.
file(GLOB shared_sources CONFIGURE_DEPENDS keeper/*.c ../population/*.c ../support/*.c)
list(FILTER shared_sources EXCLUDE REGEX "/support/(json_reader|terminal)\\.c$")
add_library(keeper_objects OBJECT ${shared_sources} ../base/affinity.c ../base/error.c
  ../base/machine.c)
target_include_directories(keeper_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(keeper_objects PUBLIC m ${CMAKE_DL_LIBS})

add_library(covey_jobs MODULE cache_folder.c cores.c segment.c ../fleet/spread.c)
target_link_libraries(covey_jobs PRIVATE keeper_objects)
# Its copy of the error message must not be confused with libcovey's.
target_link_options(covey_jobs PRIVATE "LINKER:-Bsymbolic")

# Preloaded into Python, so it brings nothing along.
add_library(covey_watch MODULE watch/calls.c watch/children.c watch/effects.c watch/journal.c
  watch/probes.c)
target_include_directories(covey_watch PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(covey_watch PRIVATE ${CMAKE_DL_LIBS})

file(GLOB supervisor_sources CONFIGURE_DEPENDS commands/*.c devices/*.c inputs/*.c run/*.c supervisor/*.c)
add_library(supervisor_objects OBJECT ${supervisor_sources} placement.c)
target_include_directories(supervisor_objects SYSTEM PUBLIC ${SQLITE_HEADERS} ${PCRE2_HEADERS})
target_link_libraries(supervisor_objects PUBLIC ${SQLITE} ${PCRE2} keeper_objects Threads::Threads)
