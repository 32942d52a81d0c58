# One ctest entry for each file, on the package in build/python.
file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE "^.*/test_(.*)\\.py$" "python/\\1" name ${file})
  add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q ${file} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python LABELS python)
endforeach()
