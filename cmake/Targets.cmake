# Settings that every target shares, and the helpers that declare targets.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The libraries go into shared objects too, such as Python's extensions. Hidden symbols keep their calls direct.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Finds a program that only speeds the build up. If it is removed later, the next build configures again without it.
function(stepcast_find_accelerator variable name)
  if(IS_ABSOLUTE "${${variable}}" AND NOT EXISTS "${${variable}}")
    unset(${variable} CACHE)
  endif()
  find_program(${variable} ${name})
  if(IS_ABSOLUTE "${${variable}}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${${variable}})
  endif()
endfunction()

stepcast_find_accelerator(STEPCAST_CCACHE ccache)
if(STEPCAST_CCACHE)
  # Relative paths let checkouts in different folders share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${STEPCAST_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

stepcast_find_accelerator(STEPCAST_MOLD mold)
if(STEPCAST_MOLD AND PROJECT_IS_TOP_LEVEL AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
  add_link_options(-fuse-ld=mold)
endif()

function(stepcast_warnings target)
  # Designated initialisers leave fields at their defaults on purpose. GCC 12's -Wrestrict misfires inside
  # std::string (GCC bug 105329), and its -Wmaybe-uninitialized inside std::optional (80635).
  # A newer compiler's warning must not stop pip, or a project that only uses stepcast.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${STEPCAST_WERROR}>:-Werror>
      -Wno-missing-field-initializers>
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-maybe-uninitialized>)
endfunction()

# The library stepcast::FOLDER. Its include path holds that folder alone, so an include from a folder that the
# target does not link fails to build.
function(stepcast_library folder)
  add_library(stepcast_${folder} STATIC ${ARGN})
  add_library(stepcast::${folder} ALIAS stepcast_${folder})
  set(view ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${view}/${folder} SYMBOLIC)
  target_include_directories(stepcast_${folder} PUBLIC $<BUILD_INTERFACE:${view}>)
  stepcast_warnings(stepcast_${folder})
endfunction()
