common = declare_dependency(
  include_directories: top,
  dependencies: [capnp_rpc, threads],
  link_with: static_library('common',
    'child.cpp', 'error.cpp', 'files.cpp', 'home.cpp', 'line_reader.cpp', 'rpc.cpp', 'sockets.cpp',
    'units.cpp', 'write_queue.cpp',
    include_directories: top, dependencies: capnp_rpc))
