subdir('supervisor')

pool = declare_dependency(
  dependencies: [supervisor, toml],
  link_with: static_library('pool',
    'build_runner.cpp', 'catalog.cpp', 'cgroups.cpp', 'config.cpp', 'leases.cpp', 'priority.cpp',
    'scheduler.cpp', 'site.cpp', 'supervised_vm.cpp', 'warm_snapshot.cpp',
    dependencies: [supervisor, toml]))
