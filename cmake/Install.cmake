# A package that can be moved as a whole. It finds LibTorch and the other libraries where they were
# when it was built.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fwdgrad)

# The build tree has the installed tree's shape, so one search path serves both.
function(fwdgrad_find_libraries_after_moving target)
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH
    "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};$ORIGIN/../lib;${FWDGRAD_TORCH_LIBRARY_DIR}")
endfunction()

fwdgrad_find_libraries_after_moving(fwdgrad)
install(TARGETS fwdgrad fwdgrad_theory EXPORT fwdgrad FILE_SET HEADERS)
if(TARGET fwdgrad_mpi)
  fwdgrad_find_libraries_after_moving(fwdgrad_mpi)
  install(TARGETS fwdgrad_mpi EXPORT fwdgrad FILE_SET HEADERS)
endif()
install(EXPORT fwdgrad NAMESPACE fwdgrad:: FILE fwdgradTargets.cmake DESTINATION ${package_dir})

configure_file(cmake/fwdgradConfig.cmake.in fwdgradConfig.cmake @ONLY)
write_basic_package_version_file(fwdgradConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fwdgradConfig.cmake
              ${PROJECT_BINARY_DIR}/fwdgradConfigVersion.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION share/fwdgrad)

if(FWDGRAD_BUILD_APPS)
  foreach(app mnist_compare paper_figures convergence_rate joint_descent)
    fwdgrad_find_libraries_after_moving(${app})
    install(TARGETS ${app} DESTINATION bin)
  endforeach()
  install(DIRECTORY data/mnist DESTINATION share/fwdgrad)
endif()
