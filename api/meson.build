pool_schema = custom_target(input: 'pool.capnp', output: schema_outputs, command: compile_schema)

# The one part of this folder that pool/ may use: supervisors serve its Runner themselves.
api_schema = declare_dependency(
  sources: pool_schema[1],
  link_with: static_library('api_schema', pool_schema, dependencies: capnp_rpc))

client = declare_dependency(
  dependencies: [api_schema, common],
  link_with: static_library('fcvm-pool-client', 'client.cpp', dependencies: [api_schema, common]))

cli_sources = files(
  'cli/actions.cpp', 'cli/attach.cpp', 'cli/environment.cpp', 'cli/listings.cpp', 'cli/main.cpp')
daemon_sources = files('daemon.cpp', 'doctor.cpp', 'server.cpp')
