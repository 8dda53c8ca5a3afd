"""How large stored things may be. Readers refuse what is beyond these, and so writers do as well."""

MAX_DOCUMENT_SIZE = 16 << 20
"""A manifest, a mark or a page of the journal."""
MAX_RECORD_SIZE = 1 << 30
MAX_PARTS = 1 << 18
MAX_FILES = 1 << 22
"""Of one part, with its empty folders."""
MAX_METRICS = 1 << 17
MAX_METRIC_DIGITS = 4299
"""The JSON parser reads no longer number."""
MAX_CHECKPOINT_SIZE = 1 << 60

MAX_NAME_SIZE = 3072
"""In bytes, of a file's path within its checkpoint. It leaves room for the tier's own within PATH_MAX."""
MAX_DEPTH = 100
"""Of containers in a state, and of folders in a checkpoint."""

MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 59
"""In a shape, with each 0 taken as 1. Strides in bytes then fit into 64 bits."""
