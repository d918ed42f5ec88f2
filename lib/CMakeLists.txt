# The kernels, which know nothing of LibTorch.
add_library(fwdgrad_kernels OBJECT)
fwdgrad_configure(fwdgrad_kernels)
set_target_properties(fwdgrad_kernels PROPERTIES UNITY_BUILD OFF)  # Highway re-includes each file.
target_include_directories(fwdgrad_kernels PRIVATE .)
# Optimised in every build type. Only the fused multiply-adds written out may be used, so that
# noise has the same bits everywhere.
target_compile_options(fwdgrad_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O2;-ffp-contract=off>"
                       "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-fPIC>")

add_library(fwdgrad_threads OBJECT fwdgrad/runtime/parallel.cpp)
fwdgrad_configure(fwdgrad_threads)
target_include_directories(fwdgrad_threads PRIVATE .)
target_link_libraries(fwdgrad_threads PRIVATE torch $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# The convergence theory, which users may link without LibTorch.
add_library(fwdgrad_theory STATIC
  fwdgrad/theory/diagonal.cpp
  fwdgrad/theory/pl_bound.cpp
  fwdgrad/theory/recurrence.cpp
  fwdgrad/theory/spherical.cpp
  fwdgrad/theory/variance.cpp)
add_library(fwdgrad::theory ALIAS fwdgrad_theory)
fwdgrad_configure(fwdgrad_theory)
set_target_properties(fwdgrad_theory PROPERTIES EXPORT_NAME theory)
target_sources(fwdgrad_theory PUBLIC FILE_SET HEADERS FILES
  fwdgrad/theory/diagonal.h
  fwdgrad/theory/distribution.h
  fwdgrad/theory/optimum.h
  fwdgrad/theory/pl_bound.h
  fwdgrad/theory/spherical.h
  fwdgrad/theory/theory.h
  fwdgrad/theory/variance.h)

# The library that users link.
add_library(fwdgrad SHARED
  fwdgrad/core/activation.cpp
  fwdgrad/core/directions.cpp
  fwdgrad/core/guess.cpp
  fwdgrad/core/layout.cpp
  fwdgrad/core/measurer.cpp
  fwdgrad/core/noise.cpp
  fwdgrad/core/perturbation.cpp
  fwdgrad/core/probe.cpp
  fwdgrad/core/readings.cpp
  fwdgrad/core/readout.cpp
  fwdgrad/core/rule.cpp
  fwdgrad/diagnostics/check.cpp
  fwdgrad/diagnostics/diagnose.cpp
  fwdgrad/diagnostics/predicted_variance.cpp
  fwdgrad/diagnostics/spherical_trial.cpp
  fwdgrad/distributed/communicator.cpp
  fwdgrad/distributed/ranks.cpp
  fwdgrad/distributed/sharded.cpp
  fwdgrad/estimator/agreement.cpp
  fwdgrad/estimator/apply_rule.cpp
  fwdgrad/estimator/candidates.cpp
  fwdgrad/estimator/estimate.cpp
  fwdgrad/estimator/estimator.cpp
  fwdgrad/estimator/example_proof.cpp
  fwdgrad/estimator/gradient_writer.cpp
  fwdgrad/estimator/guess_in_use.cpp
  fwdgrad/estimator/layer_gradients.cpp
  fwdgrad/estimator/layer_plan.cpp
  fwdgrad/estimator/layer_variables.cpp
  fwdgrad/estimator/loss_credit.cpp
  fwdgrad/estimator/method_options.cpp
  fwdgrad/estimator/noise_state.cpp
  fwdgrad/estimator/parts.cpp
  fwdgrad/estimator/predicted_slopes.cpp
  fwdgrad/estimator/reach_tests.cpp
  fwdgrad/estimator/reduced_guess.cpp
  fwdgrad/estimator/sigma.cpp
  fwdgrad/estimator/simulated.cpp
  fwdgrad/estimator/step.cpp
  fwdgrad/estimator/task.cpp
  fwdgrad/estimator/told.cpp
  fwdgrad/estimator/unit_variables.cpp
  fwdgrad/estimator/variables.cpp
  fwdgrad/estimator/weight_variables.cpp
  fwdgrad/fused/activation_evaluator.cpp
  fwdgrad/fused/algebra_evaluator.cpp
  fwdgrad/fused/low_rank.cpp
  fwdgrad/fused/output_loss.cpp
  fwdgrad/fused/perceptron_batch.cpp
  fwdgrad/fused/perceptron_form.cpp
  fwdgrad/fused/perceptron_measurer.cpp
  fwdgrad/fused/perceptron_reduction.cpp
  fwdgrad/fused/recogniser.cpp
  fwdgrad/guesses/backprop.cpp
  fwdgrad/guesses/head_backprop.cpp
  fwdgrad/guesses/learned.cpp
  fwdgrad/guesses/learned_synthetic.cpp
  fwdgrad/guesses/stored.cpp
  fwdgrad/guesses/synthetic.cpp
  fwdgrad/layers/fast_product.cpp
  fwdgrad/layers/layer.cpp
  fwdgrad/layers/layer_use.cpp
  fwdgrad/noise/guided.cpp
  fwdgrad/noise/noise_tensor.cpp
  fwdgrad/noise/pgpe.cpp
  fwdgrad/noise/reduced_draw.cpp
  fwdgrad/noise/sampler.cpp
  fwdgrad/noise/scaled.cpp
  fwdgrad/noise/seeded.cpp
  fwdgrad/noise/snes.cpp
  fwdgrad/noise/standard.cpp
  fwdgrad/objectives/mlp.cpp
  fwdgrad/objectives/quadratic.cpp
  fwdgrad/operators/embedding_rows.cpp
  fwdgrad/operators/operator_facts.cpp
  fwdgrad/operators/packed_sequences.cpp
  fwdgrad/operators/plain_operators.cpp
  fwdgrad/operators/plain_transformer.cpp
  fwdgrad/operators/random_order.cpp
  fwdgrad/operators/random_replay.cpp
  fwdgrad/operators/tangent_formulas.cpp
  fwdgrad/operators/tangent_rules.cpp
  fwdgrad/optim/bfg.cpp
  fwdgrad/optim/checked.cpp
  fwdgrad/optim/lean_es.cpp
  fwdgrad/optim/momentum.cpp
  fwdgrad/optim/rates.cpp
  fwdgrad/optim/snes.cpp
  fwdgrad/rules/best_pairs.cpp
  fwdgrad/rules/built_in.cpp
  fwdgrad/rules/standardised_losses.cpp
  fwdgrad/run/chunk_plan.cpp
  fwdgrad/run/clean_products.cpp
  fwdgrad/run/closure_measurer.cpp
  fwdgrad/run/fast_pass.cpp
  fwdgrad/run/looped.cpp
  fwdgrad/run/offset_survey.cpp
  fwdgrad/run/perturbed_loss.cpp
  fwdgrad/run/reduced_offsets.cpp
  fwdgrad/run/row_axes.cpp
  fwdgrad/run/row_run.cpp
  fwdgrad/run/stacked_attention.cpp
  fwdgrad/run/stacked_entrywise.cpp
  fwdgrad/run/stacked_formulas.cpp
  fwdgrad/run/stacked_rules.cpp
  fwdgrad/run/stacking.cpp
  fwdgrad/run/stand_ins.cpp
  fwdgrad/run/transforms.cpp
  fwdgrad/run/weight_subspace.cpp
  fwdgrad/runtime/archive.cpp
  fwdgrad/runtime/free_memory.cpp
  fwdgrad/runtime/heap.cpp
  fwdgrad/runtime/interruption.cpp
  fwdgrad/runtime/own_arithmetic.cpp
  fwdgrad/runtime/process_switches.cpp
  fwdgrad/runtime/rounding.cpp
  fwdgrad/trace/audit.cpp
  fwdgrad/trace/head_shortcuts.cpp
  fwdgrad/trace/interposer.cpp
  fwdgrad/trace/journal.cpp
  fwdgrad/trace/layer_call.cpp
  fwdgrad/trace/layer_visitor.cpp
  fwdgrad/trace/loss_runner.cpp
  fwdgrad/trace/operator_hook.cpp
  fwdgrad/trace/outside_graphs.cpp
  fwdgrad/trace/provenance.cpp
  fwdgrad/trace/repeat_check.cpp
  fwdgrad/trace/residual_stream.cpp
  fwdgrad/trace/script.cpp
  fwdgrad/trace/trace.cpp
  fwdgrad/trace/weight_memory.cpp
  fwdgrad/trace/weight_views.cpp
  fwdgrad/trace/write_guard.cpp
  fwdgrad/unrolled/persistent_es.cpp)
add_library(fwdgrad::fwdgrad ALIAS fwdgrad)
fwdgrad_configure_with_torch(fwdgrad)
set_target_properties(fwdgrad PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_sources(fwdgrad PUBLIC FILE_SET HEADERS FILES
  fwdgrad/core/activation.h
  fwdgrad/core/credit.h
  fwdgrad/core/directions.h
  fwdgrad/core/guess.h
  fwdgrad/core/layout.h
  fwdgrad/core/noise.h
  fwdgrad/core/objective.h
  fwdgrad/core/perturb.h
  fwdgrad/core/probe.h
  fwdgrad/core/readings.h
  fwdgrad/core/rule.h
  fwdgrad/core/unroll.h
  fwdgrad/diagnostics/check.h
  fwdgrad/diagnostics/diagnose.h
  fwdgrad/diagnostics/measured.h
  fwdgrad/diagnostics/spherical_trial.h
  fwdgrad/distributed/communicator.h
  fwdgrad/distributed/sharding.h
  fwdgrad/estimator/candidates.h
  fwdgrad/estimator/estimate.h
  fwdgrad/estimator/estimator.h
  fwdgrad/estimator/guess_use.h
  fwdgrad/estimator/method_options.h
  fwdgrad/estimator/named_methods.h
  fwdgrad/estimator/options.h
  fwdgrad/fwdgrad.h
  fwdgrad/guesses/bootstrapped.h
  fwdgrad/guesses/head_backprop.h
  fwdgrad/guesses/learned.h
  fwdgrad/guesses/learned_synthetic.h
  fwdgrad/guesses/stored.h
  fwdgrad/guesses/synthetic.h
  fwdgrad/noise/guide.h
  fwdgrad/noise/guided.h
  fwdgrad/noise/held.h
  fwdgrad/noise/pgpe.h
  fwdgrad/noise/scaled.h
  fwdgrad/noise/snes.h
  fwdgrad/noise/standard.h
  fwdgrad/objectives/mlp.h
  fwdgrad/objectives/quadratic.h
  fwdgrad/optim/adam.h
  fwdgrad/optim/bfg.h
  fwdgrad/optim/checked.h
  fwdgrad/optim/estimating.h
  fwdgrad/optim/lean_es.h
  fwdgrad/optim/momentum.h
  fwdgrad/optim/rates.h
  fwdgrad/optim/sgd.h
  fwdgrad/optim/snes.h
  fwdgrad/rules/best_pairs.h
  fwdgrad/rules/built_in.h
  fwdgrad/rules/nes_utilities.h
  fwdgrad/rules/standardised_losses.h
  fwdgrad/runtime/archive.h
  fwdgrad/unrolled/persistent_es.h
  fwdgrad/version.h)
target_link_libraries(fwdgrad PUBLIC torch fwdgrad_theory PRIVATE $<BUILD_INTERFACE:fwdgrad_json>
  $<BUILD_INTERFACE:fwdgrad_kernels> $<BUILD_INTERFACE:fwdgrad_threads>)
# A conda LibTorch needs the C++ runtime beside it, which may be newer than the user's compiler's.
target_link_directories(fwdgrad PUBLIC $<BUILD_INTERFACE:${FWDGRAD_TORCH_LIBRARY_DIR}>)
# Conda's linker looks for a library's own dependencies only in its sysroot, unless it is told.
target_link_options(fwdgrad INTERFACE
  $<BUILD_INTERFACE:LINKER:-rpath-link,${FWDGRAD_TORCH_SEARCH_PATH}>)
# The libtorch.so of PyTorch 2.11's wheel exports a std::filesystem::remove_all that crashes, so
# our programs must find the C++ runtime's first.
if("stdc++" IN_LIST CMAKE_CXX_IMPLICIT_LINK_LIBRARIES)
  target_link_options(fwdgrad INTERFACE
    "$<BUILD_INTERFACE:LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state>")
endif()

add_subdirectory(fwdgrad/joint)
if(MPI_CXX_FOUND)
  add_subdirectory(fwdgrad/distributed)
endif()

if(hwy_FOUND)
  target_sources(fwdgrad_kernels PRIVATE
    fwdgrad/kernels/dots_simd.cpp
    fwdgrad/kernels/noise_simd.cpp
    fwdgrad/kernels/offsets.cpp
    fwdgrad/kernels/perceptron.cpp
    fwdgrad/kernels/pointwise_simd.cpp
    fwdgrad/kernels/product_simd.cpp
    fwdgrad/kernels/rounding_simd.cpp
    fwdgrad/kernels/transpose.cpp
    fwdgrad/kernels/triangular_simd.cpp)
  # Without these, GCC undoes the interleaving that hides each instruction's delay.
  set_source_files_properties(fwdgrad/kernels/noise_simd.cpp PROPERTIES COMPILE_OPTIONS
    "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc;-fschedule-insns;-fsched-pressure>")
  target_sources(fwdgrad PRIVATE
    fwdgrad/fused/simd_clean_pass.cpp
    fwdgrad/fused/simd_measure.cpp
    fwdgrad/runtime/simd_algebra.cpp
    fwdgrad/noise/simd_reduced_draw.cpp)
  target_compile_definitions(fwdgrad PRIVATE FWDGRAD_HAS_HIGHWAY)
  target_link_libraries(fwdgrad_kernels PRIVATE hwy::hwy)
  target_compile_definitions(fwdgrad_kernels PRIVATE ${FWDGRAD_SIMD_TARGETS})
else()
  target_sources(fwdgrad_kernels PRIVATE fwdgrad/kernels/noise_portable.cpp)
endif()

if(FWDGRAD_CUDA)
  target_sources(fwdgrad_kernels PRIVATE fwdgrad/kernels/noise_cuda.cu
    fwdgrad/kernels/rounding_cuda.cu)
  set_target_properties(fwdgrad_kernels PROPERTIES CUDA_STANDARD 20)
  target_compile_definitions(fwdgrad PRIVATE FWDGRAD_HAS_CUDA)
endif()
