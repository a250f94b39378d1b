project('fcvm-pool', 'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2', 'werror=true', 'b_staticpic=false'])

cpp = meson.get_compiler('cpp')
add_project_arguments(
  # KJ's error-checking macros expand to an if-else.
  '-Wno-dangling-else',
  '-ffunction-sections', '-fdata-sections', '-DNDEBUG',
  '-DFCVM_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp')
add_project_link_arguments('-Wl,--gc-sections', language: 'cpp')
sanitized = get_option('b_sanitize') != 'none'

# The CLI and the supervisor start on every fork's path, and each shared library would cost them
# most of a millisecond.
capnp = dependency('capnp', static: true, include_type: 'system')
capnp_rpc = dependency('capnp-rpc', static: true, include_type: 'system')
uring = dependency('liburing', static: true)
lz4 = dependency('liblz4', static: true)
xxhash = dependency('libxxhash', static: true)
seccomp = dependency('libseccomp', static: true)
# KJ refers to getaddrinfo, which a static program cannot use and these two never call.
quick_start = sanitized ? [] : [
  '-static-pie', '-Wl,--wrap=getaddrinfo,--defsym=__wrap_getaddrinfo=abort',
]
threads = dependency('threads')
boost = dependency('boost')
json = dependency('nlohmann_json')
cli11 = dependency('CLI11')
toml = dependency('tomlplusplus')
archive = dependency('libarchive')
jemalloc = dependency('jemalloc')

top = include_directories('.')
schema_outputs = ['@PLAINNAME@.c++', '@PLAINNAME@.h']
compile_schema = [
  find_program('capnp'), 'compile', '-I', '@SOURCE_ROOT@', '--src-prefix', '@SOURCE_ROOT@', '-oc++', '@INPUT@',
]

# Each folder is a library that links only to those before it.
subdir('common')
subdir('memfd')
subdir('guest')
subdir('snapshotter')
subdir('api')
subdir('pool')
subdir('bench')

# The programs and the guest's files lie side by side, which is how they find each other.
programs = [
  executable('fcvm-pool', cli_sources, dependencies: [client, cli11, json], link_args: quick_start),
  executable('fcvm-pool-daemon', daemon_sources, dependencies: [pool, jemalloc]),
  executable('fcvm-pool-supervisor', supervisor_sources, dependencies: supervisor, link_args: quick_start),
  executable('fcvm-pool-builder', builder_sources, dependencies: image),
  executable('fcvm-pool-bench', bench_sources, dependencies: [pool, client, cli11]),
]
kernel = meson.project_source_root() / get_option('kernel')
pack = find_program('guest/pack')
programs += [
  custom_target(output: 'vmlinux', build_by_default: true,
    command: [pack, 'elf', kernel, '@OUTPUT@']),
  custom_target(output: 'modules.sqfs', build_by_default: true,
    command: [pack, 'modules', kernel, '@OUTPUT@']),
  custom_target(output: 'initramfs.cpio', input: agent, build_by_default: true,
    command: [pack, 'initramfs', kernel, '@OUTPUT@', '@INPUT0@', boot_modules]),
]
fs = import('fs')
programs += [
  fs.copyfile(find_program('busybox').full_path()),
  fs.copyfile('packaging/fcvm-pool-fix-host'),
]
alias_target('product', programs)

gtest = dependency('gtest')
gtest_main = dependency('gtest_main')
subdir('tests')
