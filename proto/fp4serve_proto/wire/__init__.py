"""The encoding and the constants that the client and the server share. It is not for users."""

MAX_MESSAGE_BYTES = 1 << 30  # A server may set no higher limit, since protobuf stops at 2 GiB.
MAX_NAME_LENGTH = 256
CHUNK_BYTES = 1 << 20
TENSOR_ALIGNMENT = 16  # Every offset in a payload or in the results is a multiple of this.

# These are the keys of gRPC metadata.
AUTHORIZATION = "authorization"
REQUEST_ID = "x-request-id"
RETRY_AFTER = "retry-after"
