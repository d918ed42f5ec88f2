target_sources(fwdgrad_apps PRIVATE
  support/datasets/csv_images.cpp
  support/datasets/csv_row.cpp
  support/datasets/data_files.cpp
  support/datasets/gzip_reader.cpp
  support/datasets/idx.cpp
  support/datasets/stored_dataset.cpp
  support/memory.cpp
  support/report/claims.cpp
  support/report/csv_log.cpp
  support/report/file_contents.cpp
  support/report/gnuplot_script.cpp
  support/report/output_file.cpp
  support/report/page_layout.cpp
  support/report/plot.cpp
  support/report/process.cpp
  support/report/table.cpp
  support/toml_text.cpp
  support/training/method.cpp
  support/training/settings.cpp)
set_source_files_properties(support/report/plot.cpp PROPERTIES
  COMPILE_DEFINITIONS "FWDGRAD_GNUPLOT=\"${FWDGRAD_GNUPLOT}\"")
target_sources(fwdgrad_apps_torch PRIVATE
  support/datasets/dataset.cpp
  support/training/architecture.cpp
  support/training/archive_check.cpp
  support/training/network.cpp
  support/training/presets.cpp
  support/training/script_model.cpp
  support/training/trainer.cpp)

# Flags, logging and progress bars, which only the programs themselves use.
add_library(fwdgrad_console STATIC
  support/app.cpp support/claims_folder.cpp support/flags.cpp support/progress.cpp)
fwdgrad_configure(fwdgrad_console)
target_link_libraries(fwdgrad_console
  PUBLIC fwdgrad_apps CLI11::CLI11 spdlog::spdlog PRIVATE indicators::indicators)

# The choice of device, threads and ranks, for the programs that use LibTorch.
add_library(fwdgrad_hardware STATIC support/hardware.cpp support/neighbours.cpp support/ranks.cpp)
fwdgrad_configure(fwdgrad_hardware)
target_link_libraries(fwdgrad_hardware PUBLIC fwdgrad_console fwdgrad_apps_torch)
if(TARGET fwdgrad_mpi)
  # It is loaded, not linked, and only under a launcher.
  add_dependencies(fwdgrad_hardware fwdgrad_mpi)
  target_link_libraries(fwdgrad_hardware PRIVATE ${CMAKE_DL_LIBS})
  target_compile_definitions(fwdgrad_hardware PRIVATE
    FWDGRAD_MPI_LIBRARY="$<TARGET_SONAME_FILE_NAME:fwdgrad_mpi>")
endif()
