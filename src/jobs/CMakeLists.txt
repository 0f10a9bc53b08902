# What both the command and the Python package need: keepers and populations.
file(GLOB shared_sources CONFIGURE_DEPENDS common/*.c keeper/*.c ../population/*.c)
add_library(keeper_objects OBJECT ${shared_sources} ../base/error.c ../base/machine.c)
target_include_directories(keeper_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(keeper_objects PUBLIC m ${CMAKE_DL_LIBS})

add_library(covey_jobs MODULE segment.c spread.c words.c)
target_link_libraries(covey_jobs PRIVATE keeper_objects)
# Its copy of the error message must not be confused with libcovey's.
target_link_options(covey_jobs PRIVATE "LINKER:-Bsymbolic")

file(GLOB supervisor_sources CONFIGURE_DEPENDS commands/*.c devices/*.c run/*.c supervisor/*.c)
add_library(supervisor_objects OBJECT ${supervisor_sources} placement.c)
target_include_directories(supervisor_objects SYSTEM PUBLIC ${SQLITE_HEADERS} ${PCRE2_HEADERS})
target_link_libraries(supervisor_objects PUBLIC ${SQLITE} ${PCRE2} keeper_objects Threads::Threads)
