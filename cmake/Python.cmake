# Finds nanobind in the Python that -DPython_EXECUTABLE names, as pip does. Sets STEPCAST_HAS_PYTHON.

set(STEPCAST_HAS_PYTHON OFF)
if(NOT Python_EXECUTABLE OR NOT PROJECT_IS_TOP_LEVEL)
  return()
elseif(IS_ABSOLUTE "${Python_EXECUTABLE}" AND NOT EXISTS "${Python_EXECUTABLE}")
  message(WARNING "The Python package is left out, since ${Python_EXECUTABLE} does not exist.")
  return()
endif()

# FindPython would keep the headers of an interpreter that was named before.
if(NOT Python_EXECUTABLE STREQUAL "${STEPCAST_LAST_PYTHON}")
  get_cmake_property(cached CACHE_VARIABLES)
  list(FILTER cached INCLUDE REGEX "^_Python_")
  foreach(variable IN LISTS cached)
    unset(${variable} CACHE)
  endforeach()
  set(STEPCAST_LAST_PYTHON ${Python_EXECUTABLE} CACHE INTERNAL "")
endif()

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(nanobind_DIR "${nanobind_folder}" CACHE PATH "nanobind's CMake files" FORCE)
  find_package(nanobind CONFIG QUIET)
  set(problem "has no nanobind; install it with pip")
else()
  set(problem "is older than 3.10 or lacks its headers; install python3-dev (apt) or python3-devel (dnf)")
endif()

if(NOT nanobind_FOUND)
  message(FATAL_ERROR "${Python_EXECUTABLE} ${problem}.")
endif()
set(STEPCAST_HAS_PYTHON ON)
