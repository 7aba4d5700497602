"""The limits that the manual states. A request that is past one is refused before any work starts."""

MAX_EXPERIMENTS = 100_000
MAX_RANKS = 256
MAX_THREADS = 1024
MAX_LOADER_WORKERS = 512
MAX_PREFETCH_FACTOR = 1024
MAX_TIMEOUT_S = 2_000_000  # The system waits for at most 2**31 milliseconds.
MAX_VERIFIED_STEPS = 100_000
MAX_WHOLE = 2**63 - 1  # what a tensor's size and a parquet column hold
MAX_OVERRIDE_CHARACTERS = 2**16
MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 20_000  # counted after aliases are expanded
MAX_TEXT_BYTES = 16 * 2**20  # of verify.input
MAX_SNAPSHOT_ENTRIES = 20_000
MAX_SNAPSHOT_BYTES = 100 * 2**20
MAX_SETTINGS_FILE_BYTES = 2**20  # in a snapshot
MAX_NESTING = 32
MAX_INTERPOLATIONS = 1_000  # look-ups that resolving one config takes
MAX_LOG_BYTES = 16 * 2**20  # A longer log loses its middle.
# `replay` reads a series of calls, or a folder, up to the first limits, and times a sample within the others.
MAX_READ_CALLS = 4096
MAX_READ_BYTES = 2**30
MAX_READ_FILES = 4096
MAX_REPLAYED_CALLS = 1024
MAX_REPLAYED_ITEMS = 2048
MAX_REPLAYED_BYTES = 2**29
# Free decoding reads a seeded sample of a file's or a folder's items, and times the first of those.
MAX_PROMPTS = 160
MAX_GENERATED_ITEMS = 32
MAX_GENERATED_RECORDING_S = 300  # A longer one is cut into pieces.
# Of a script's modules. Their calls are kept and sampled within the limits of `replay`.
MAX_RECORDED_MODULES = 16
MAX_RECORDED_CALLS = 2**17  # of one module, after which the script is stopped
MAX_RECORDED_CALL_BYTES = 2**28
MAX_RECORDED_WEIGHT_BYTES = 2**34
MAX_BUNDLE_FILES = 100_000
MAX_BUNDLE_BYTES = 2**36  # unpacked
MAX_BUNDLE_MANIFEST_BYTES = 2**26
MAX_BUNDLE_GROWTH = 100  # how many times its own size a bundle may unpack to
MAX_FREELY_GROWN_BUNDLE_BYTES = 2**28  # A smaller one may grow by more.
