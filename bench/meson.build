bench_sources = files(
  'baselines.cpp', 'cases.cpp', 'copying_handler.cpp', 'main.cpp', 'report.cpp', 'usage.cpp',
  'workbench.cpp')

executable('parts', 'parts.cpp', dependencies: [snapshotter, dependency('benchmark')])
