# Asks a Python about its PyTorch, and sets python_torch_version, python_torch_cuda (empty if it has
# none), python_torch_libraries and python_pybind11_headers.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/describe_torch.py
  OUTPUT_VARIABLE description ERROR_VARIABLE complaint RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR
    "fwdgrad is compiled against the PyTorch that it will run with, and this build cannot import "
    "one. A plain `pip install` hides your packages from the build. Run:\n"
    "  pip install torch scikit-build-core pybind11 cmake ninja\n"
    "  pip install --no-build-isolation FOLDER_OR_URL_OF_FWDGRAD\n"
    "Python says: ${complaint}")
endif()
foreach(key torch_version torch_cuda torch_libraries pybind11_headers)
  string(JSON python_${key} GET "${description}" ${key})
endforeach()
if(python_torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "fwdgrad needs PyTorch 2.10 or later, but found ${python_torch_version}.")
endif()
