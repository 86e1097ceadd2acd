cmake_minimum_required(VERSION 3.16)
project(app CXX)

find_package(briki 0.1 REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE briki::briki)
target_compile_definitions(app PRIVATE BRIKI_IS_SHARED) # that library uses the program's zlib, as any would

add_executable(static_app main.cpp)
target_link_libraries(static_app PRIVATE briki::static)
file(COPY ${briki_PLUGINS} DESTINATION ${CMAKE_CURRENT_BINARY_DIR})

# A user's own shared library may hold Briki too.
find_package(briki REQUIRED COMPONENTS static)
add_library(holder SHARED main.cpp)
target_link_libraries(holder PRIVATE briki::static)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp "")
add_executable(held_app ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(held_app PRIVATE holder)
