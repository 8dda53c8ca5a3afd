"""Limits on the size of what is stored. Readers refuse anything beyond them, so writers do too."""

MAX_DOCUMENT_SIZE = 16 << 20
"""The maximum bytes in a manifest, a mark or a page of the journal."""
MAX_RECORD_SIZE = 1 << 30
MAX_PARTS = 1 << 18
MAX_FILES = 1 << 22
"""The maximum number of files and empty folders in one part."""
MAX_METRICS = 1 << 17
MAX_METRIC_DIGITS = 4299
"""The JSON parser rejects longer numbers."""
MAX_TAGS = 64
MAX_TAG_NAME_LENGTH = 128
MAX_TAG_LENGTH = 4096
"""The maximum characters in a tag's text. Every listing of a tier reads the tags."""
MAX_CHECKPOINT_SIZE = 1 << 60

MAX_NAME_SIZE = 3072
"""The maximum bytes in a file's path within its checkpoint. The rest of PATH_MAX is for the tier's path."""
MAX_DEPTH = 100
"""The maximum nesting of containers in a state, and of folders in a checkpoint."""

MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 59
"""The maximum product of a shape, with each 0 counted as 1. Strides in bytes then fit into 64 bits."""
