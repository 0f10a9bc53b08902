# What is installed: by pip, where SKBUILD is set, or by `cmake --install`.
if(SKBUILD)
  install(TARGETS covey covey_jobs covey_command DESTINATION covey)
  install(TARGETS covey_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
  set(share ${SKBUILD_DATA_DIR}/share)
  set(manuals ${share}/man)
  set(licences ${SKBUILD_METADATA_DIR}/licenses)
else()
  include(GNUInstallDirs)
  include(CMakePackageConfigHelpers)
  set(share ${CMAKE_INSTALL_DATADIR})
  set(manuals ${CMAKE_INSTALL_MANDIR})
  set(licences ${CMAKE_INSTALL_DOCDIR})

  set_target_properties(covey PROPERTIES
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS covey EXPORT covey INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(TARGETS ${command})
  install(FILES ../include/covey.h TYPE INCLUDE)

  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/covey)
  install(EXPORT covey NAMESPACE covey:: FILE covey-config.cmake DESTINATION ${package})
  write_basic_package_version_file(covey-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/covey-config-version.cmake DESTINATION ${package})

  # From the file's own place, so that it holds after `--prefix` or a move.
  file(RELATIVE_PATH to_headers
    ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(covey.pc.in covey.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/covey.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

if(command)
  install(FILES covey.1 DESTINATION ${manuals}/man1)
  install(FILES covey.bash DESTINATION ${share}/bash-completion/completions RENAME covey)
  install(FILES covey.zsh DESTINATION ${share}/zsh/site-functions RENAME _covey)
  install(FILES covey.fish DESTINATION ${share}/fish/vendor_completions.d)
  # PCRE2 asks that its notice go with each copy. SQLite is in the public domain.
  find_file(PCRE2_NOTICE NAMES copyright LICENCE LICENCE.md NO_DEFAULT_PATH
    PATHS /usr/share/doc/libpcre2-8-0 /usr/share/licenses/pcre2-syntax /usr/share/licenses/pcre2)
  if(PCRE2_NOTICE AND PCRE2 MATCHES "\\.a$")
    file(READ ${PCRE2_NOTICE} notice)
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/PCRE2.txt "${notice}")
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/PCRE2.txt DESTINATION ${licences})
  endif()
endif()
