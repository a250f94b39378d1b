link_schema = custom_target(input: 'link.capnp', output: schema_outputs, command: compile_schema)

boot_modules = [
  'virtio_mmio', 'virtio_blk', 'virtio_console', 'vmw_vsock_virtio_transport', 'squashfs', 'ext4',
  'dm_snapshot', 'overlay',
]
# For programs that run inside a guest, whatever its image holds.
guest_options = ['b_sanitize=none']
guest_link_args = ['-static', '-s']

agent = executable('fcvm-pool-agent', link_schema,
  'agent/account.cpp', 'agent/agent.cpp', 'agent/command.cpp', 'agent/identity.cpp', 'agent/launch.cpp',
  'agent/main.cpp', 'agent/root.cpp', 'agent/transport.cpp',
  include_directories: top, dependencies: capnp,
  link_args: guest_link_args, override_options: guest_options)
