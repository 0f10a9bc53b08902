# Makes page_text.c, which holds page.html with its style and scripts in place. The scripts share one
# scope, in this order.
set(page_scripts study elements axes chart leaderboard curves settings lineage timeline main)
file(GLOB page_files ${CMAKE_CURRENT_LIST_DIR}/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})

set(SCRIPT "\"use strict\";\n")
foreach(name ${page_scripts})
  file(READ ${CMAKE_CURRENT_LIST_DIR}/${name}.js text)
  string(APPEND SCRIPT "\n${text}")
endforeach()
file(WRITE ${PROJECT_BINARY_DIR}/page.js "${SCRIPT}") # for the linter
file(READ ${CMAKE_CURRENT_LIST_DIR}/page.css STYLE)
file(READ ${CMAKE_CURRENT_LIST_DIR}/page.html page)
string(CONFIGURE "${page}" page @ONLY)

string(HEX "${page}" bytes)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
set(page_text ${PROJECT_BINARY_DIR}/page_text.c)
file(CONFIGURE OUTPUT ${page_text} CONTENT "const char page_text[] = {${bytes}0};\n" @ONLY)
