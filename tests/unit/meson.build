executable('unit-tests',
  'chunk_file_test.cpp', 'guest_link_test.cpp', 'leases_test.cpp', 'pager_test.cpp', 'rpc_test.cpp',
  'scheduler_test.cpp', 'settings_test.cpp', 'store_test.cpp', '../../api/cli/environment.cpp',
  dependencies: [pool, gtest, gtest_main],
  # They take far longer to optimise than to run.
  override_options: ['optimization=0'])
