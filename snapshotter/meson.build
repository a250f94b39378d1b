subdir('vmm')
snapshot_schema = custom_target(input: 'snapshot.capnp', output: schema_outputs, command: compile_schema)
build_schema = custom_target(input: 'build.capnp', output: schema_outputs, command: compile_schema)

snapshotter_needs = [memfd, seccomp, json]
snapshotter = declare_dependency(
  sources: [link_schema[1], host_schema[1], snapshot_schema[1], build_schema[1]],
  dependencies: snapshotter_needs,
  link_with: static_library('snapshotter',
    link_schema, host_schema, snapshot_schema, build_schema, vmm_sources,
    'guest_link.cpp', 'recipe.cpp', 'record.cpp', 'snapshot.cpp', 'store.cpp', 'vm.cpp',
    dependencies: snapshotter_needs))

image = declare_dependency(
  dependencies: [snapshotter, archive],
  link_with: static_library('image', 'image/disks.cpp', 'image/tar_stream.cpp',
    dependencies: [snapshotter, archive]))

builder_sources = files('builder.cpp')
