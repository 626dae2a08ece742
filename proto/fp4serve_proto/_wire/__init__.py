"""What both ends do to messages, and the constants that they agree on."""

MAX_MESSAGE_BYTES = 1 << 30  # the highest limit that a server may set; protobuf stops at 2 GiB
CHUNK_BYTES = 1 << 20
TENSOR_ALIGNMENT = 16  # of offsets

AUTHORIZATION, REQUEST_ID, RETRY_AFTER = "authorization", "x-request-id", "retry-after"  # metadata
