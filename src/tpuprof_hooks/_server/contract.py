"""Names that our client and our server share, beyond the .proto files."""

TPU_PROFILER = "tensorflow.TPUProfiler"
PROFILER_SERVICE = "tensorflow.ProfilerService"
JOB = "tpuprof.v1.Job"

# Keys of ProfileOptions.advanced_configuration.
STEPS = "tpuprof.steps"
FIRST_STEP = "tpuprof.first_step"

# Response metadata, percent-encoded. It arrives even when the reply is too large for the client.
SAVED_AT = "tpuprof-saved-at"
HINT = "tpuprof-hint"
