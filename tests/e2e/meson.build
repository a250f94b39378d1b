# Static, because one runs in a guest and the other in a jail that holds no libraries for it.
e2e_helpers = [
  executable('guest-tool', 'guest_tool.cpp', link_schema[1],
    include_directories: top, dependencies: capnp,
    link_args: guest_link_args, override_options: guest_options),
  executable('jail-probe', 'jail_probe.cpp',
    link_args: guest_link_args, override_options: guest_options),
]

e2e_tests = executable('e2e-tests',
  'harness.cpp', 'exec_test.cpp', 'failure_test.cpp', 'fork_test.cpp', 'isolation_test.cpp',
  'template_test.cpp',
  dependencies: [client, snapshotter, gtest, gtest_main],
  # They spend their time waiting for VMs, and GoogleTest's macros are slow to optimize.
  override_options: ['optimization=0'])

foreach suite, filter : {'e2e': '-Slow*', 'slow': 'Slow*'}
  test(suite, e2e_tests, args: '--gtest_filter=' + filter, suite: suite,
    depends: [programs, e2e_helpers], is_parallel: false, timeout: 1800)
endforeach
