# The `stepcast` package. The target stepcast-python lays it out, so that PYTHONPATH=build/python imports it.
# pip installs the component `python`, and copies the sources itself.

set(stepcast_package ${CMAKE_CURRENT_BINARY_DIR}/stepcast)
add_custom_target(stepcast-python ALL)

# The sources are linked, so an edit needs no build.
file(GLOB_RECURSE old_links ${stepcast_package}/*.py ${stepcast_package}/*.pyi)
foreach(link IN LISTS old_links)
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/stepcast
  stepcast/*.py stepcast/*.pyi stepcast/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${stepcast_package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/stepcast/${source} ${stepcast_package}/${source} SYMBOLIC)
endforeach()

# stepcast_python_module(torch/_native SOURCES a.cpp LIBRARIES stepcast::executor) declares, lays out and installs the
# extension stepcast.torch._native. Its target is python_torch_native.
function(stepcast_python_module path)
  cmake_parse_arguments(PARSE_ARGV 1 module "" "" "SOURCES;LIBRARIES")
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path FILENAME name)
  string(REGEX REPLACE "[/_]+" "_" target python/${path})
  # With -Os the module's copies of inline functions could take the place of the libraries' faster ones.
  nanobind_add_module(${target} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN stepcast ${module_SOURCES})
  target_link_libraries(${target} PRIVATE ${module_LIBRARIES})
  # What it links statically, such as the CUDA runtime, must not mix with another module's copy.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${stepcast_package}/${folder} INSTALL_RPATH_USE_LINK_PATH ON)
  stepcast_warnings(${target})
  add_dependencies(stepcast-python ${target})
  if(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION stepcast/${folder} COMPONENT python)
  endif()
endfunction()

# The programs lie together, as `stepcast` expects.
file(MAKE_DIRECTORY ${stepcast_package}/bin)
foreach(program stepcast stepcast-run stepcast-view)
  if(NOT TARGET ${program})
    continue()
  endif()
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/${program} ${stepcast_package}/bin/${program} SYMBOLIC)
  add_dependencies(stepcast-python ${program})
  if(SKBUILD)
    set_target_properties(${program} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${program} RUNTIME DESTINATION stepcast/bin COMPONENT python)
  endif()
endforeach()

stepcast_python_module(_core SOURCES core/module.cpp LIBRARIES stepcast::api)

add_subdirectory(torch)
