# avx512_model_tests runs attention with AVX-512 BF16 and VNNI, which no emulator has, on any
# processor with AVX2. The engine is compiled against this folder's models of those instructions,
# and linked ahead of the library. The other ops keep their real kernels, so it must not call them.
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB engine CONFIGURE_DEPENDS ${src}/backend/cpu/attention/*.cpp ${src}/backend/cpu/tile/*.cpp)

add_executable(avx512_model_tests model_test.cpp ../support/cpu_device.cpp ${src}/backend/isa.cpp)
set_source_files_properties(${src}/backend/isa.cpp
  PROPERTIES COMPILE_OPTIONS "-D__builtin_cpu_supports(feature)=true")
set_target_properties(avx512_model_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(avx512_model_tests PRIVATE attention_grid_suite attention_grid)

function(add_objects name sources)
  add_library(model_${name} OBJECT ${sources})
  target_compile_options(model_${name} PRIVATE ${ARGN} -I${src} -I${PROJECT_SOURCE_DIR}/include
    -DAG_TARGET=${name} -DAG_REAL=float -Og -mavx2 -mfma -ffp-contract=off -Wno-psabi)
  set_target_properties(model_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(avx512_model_tests PRIVATE model_${name})
endfunction()

set(model -I${CMAKE_CURRENT_SOURCE_DIR} -D__AVX512F__)
add_objects(avx512 "${engine}" ${model})
add_objects(avx512_bf16 "${engine}" ${model} -DAG_PAIRS)
add_objects(modelled instructions.cpp ${model} -DAG_PAIRS)
add_objects(real instructions.cpp -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -DAG_PAIRS)

add_test(NAME Avx512Model COMMAND avx512_model_tests --gtest_filter=Model.*:Int8.*:*.Alone/*)
set_tests_properties(Avx512Model PROPERTIES ENVIRONMENT ATTENTIONGRID_ISA=avx512_bf16)
