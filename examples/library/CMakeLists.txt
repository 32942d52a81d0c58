cmake_minimum_required(VERSION 3.25)
project(predict LANGUAGES CXX)

if(NOT TARGET stepcast::api)
  find_package(stepcast 0.1 REQUIRED)
endif()

add_executable(predict predict.cpp)
target_link_libraries(predict PRIVATE stepcast::api)
