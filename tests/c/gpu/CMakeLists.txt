file(STRINGS /proc/cpuinfo has_avx2 REGEX " avx2 ")
if(NOT has_avx2)
  message(STATUS "Leaving out the GPU's tests, since their emulator needs x86-64 with AVX2")
  return()
endif()

set(double ${PROJECT_SOURCE_DIR}/tests/doubles/driver)
set(emulator ${PROJECT_SOURCE_DIR}/tests/doubles/emulator)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${emulator}/*.c)
add_library(emulator OBJECT ${emulator_sources})
target_compile_definitions(emulator PRIVATE EMULATOR_FOLDER="${emulator}")
# A sanitizer would lose its way among the fibers.
target_compile_options(emulator PRIVATE -mavx2 -fno-sanitize=all -fcf-protection=none)
target_include_directories(emulator PUBLIC ${emulator})
target_link_libraries(emulator PUBLIC m ${CMAKE_DL_LIBS})

add_library(fake_driver MODULE ${double}/contexts.c ${double}/streams.c)
add_library(fake_nvrtc MODULE ${double}/nvrtc.c)
target_link_libraries(fake_driver PRIVATE emulator Threads::Threads)
foreach(library fake_driver fake_nvrtc)
  target_include_directories(${library} SYSTEM PRIVATE ${nvidia_headers})
  set_target_properties(${library} PROPERTIES C_VISIBILITY_PRESET default)
endforeach()

foreach(name test_gpu_convolutions test_gpu_kernels test_gpu_launches test_gpu_loops
    test_gpu_products test_gpu_repeats test_gpu_resident test_gpu_runs
    test_gpu_sequences)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE harness covey_objects)
  add_dependencies(${name} fake_driver fake_nvrtc)
  target_include_directories(${name} PRIVATE ${double})
  target_include_directories(${name} SYSTEM PRIVATE ${nvidia_headers})
endforeach()

target_sources(test_gpu_kernels PRIVATE trials.c)

add_library(declarations OBJECT declarations.c)
target_link_libraries(declarations PRIVATE covey_objects)
target_include_directories(declarations SYSTEM PRIVATE ${nvidia_headers})

set(doubles "COVEY_LIBCUDA=$<TARGET_FILE:fake_driver>" "COVEY_NVRTC=$<TARGET_FILE:fake_nvrtc>"
  "COVEY_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
function(add_gpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${doubles}" COST 100)
endfunction()

add_gpu_test(gpu_repeats test_gpu_repeats)
add_gpu_test(gpu_launches test_gpu_launches)
# A sanitizer sees only the host's code, all of which these runs reach.
if(COVEY_SANITIZE)
  add_gpu_test(gpu_runs test_gpu_runs)
  return()
endif()

add_executable(test_emulator test_emulator.c)
target_link_libraries(test_emulator PRIVATE emulator harness covey_objects)
add_test(NAME gpu_emulator COMMAND test_emulator)

# The mutants' copy of the generator is linked first, and the archive gives the rest.
file(GLOB generator CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/gpu/codegen/*.c)
set(tagged ${CMAKE_CURRENT_BINARY_DIR}/tagged)
list(TRANSFORM generator REPLACE ".*/" "${tagged}/" OUTPUT_VARIABLE copies)
list(APPEND copies ${tagged}/kernel_text.c ${tagged}/sites.c)
file(MAKE_DIRECTORY ${tagged})
add_custom_command(OUTPUT ${copies} DEPENDS tag_sites.awk ${generator} ${kernel_files}
  COMMAND awk -v folder=${tagged} -f ${CMAKE_CURRENT_SOURCE_DIR}/tag_sites.awk ${generator}
    ${kernel_files})
set_source_files_properties(${copies} PROPERTIES COMPILE_OPTIONS "-O0;-w" INCLUDE_DIRECTORIES ${generated})
add_executable(test_gpu_mutants test_gpu_mutants.c trials.c ${copies})
target_link_libraries(test_gpu_mutants PRIVATE harness covey_archive)
set_target_properties(test_gpu_mutants PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(test_gpu_mutants fake_driver fake_nvrtc)
add_gpu_test(gpu_mutants test_gpu_mutants)

# A case's seeds take the modes in turn. The mode "fma" is what sm_75 gets anyway.
function(add_gpu_cases architecture first_seed seeds modes)
  add_gpu_test(gpu_cases_sm${architecture} ${CMAKE_COMMAND} -E env FAKE_SM=${architecture}
    COVEY_TEST_FIRST_SEED=${first_seed} COVEY_TEST_GPU_SEEDS=${seeds} COVEY_TEST_MODE=${modes}
    $<TARGET_FILE:test_gpu_kernels> cases)
endfunction()
add_gpu_cases(90 0 4 float32,tf32,resident,resident-tf32)
add_gpu_cases(86 4 1 float32,tf32,resident-tf32)
add_gpu_cases(75 5 1 float32,resident)
# The bound for TF32 comes from rounding the states, which in these cases are not the factors.
add_gpu_test(gpu_cases_padded ${CMAKE_COMMAND} -E env COVEY_TEST_GPU_SEEDS=2
  COVEY_TEST_MODE=float32,resident $<TARGET_FILE:test_gpu_kernels> padded)
add_gpu_test(gpu_selftest test_gpu_kernels selftest)
add_gpu_test(gpu_second_order ${CMAKE_COMMAND} -E env COVEY_TEST_ORDER=2
  $<TARGET_FILE:test_gpu_kernels> cases activations)
add_gpu_test(gpu_products test_gpu_products)
add_gpu_test(gpu_loops test_gpu_loops)
add_gpu_test(gpu_resident test_gpu_resident)
add_gpu_test(gpu_products_sm86 ${CMAKE_COMMAND} -E env FAKE_SM=86 $<TARGET_FILE:test_gpu_products>
  a_weights_*)
add_gpu_test(gpu_sequences test_gpu_sequences)
add_gpu_test(gpu_convolutions test_gpu_convolutions)
add_gpu_test(gpu_steps test_steps gpu)
add_gpu_test(gpu_sharing test_sharing gpu)
