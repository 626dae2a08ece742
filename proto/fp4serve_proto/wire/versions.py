"""The words for a version that is not the required one, which either end may notice."""

from fp4serve_proto.checkpoints.identity import describe_model
from fp4serve_proto.v1 import fp4serve_pb2 as pb


def describe_mismatch(required: str, held: pb.WeightsInfo) -> str:
    return f"the call requires version {required}, but {held.name!r} has {describe_weights(held)}"


def describe_weights(held: pb.WeightsInfo) -> str:
    """Give the version, and whatever could tell a person why it is not another."""
    words = [held.version]
    if held.HasField("model"):
        model = held.model
        words.append(f"from {describe_model(model.name, model.revision, model.digest)}")
    if held.revision:
        words.append(f"uploaded as revision {held.revision!r}")
    if held.HasField("layer"):
        words.append(f"with {held.layer.activations} activations")
    return ", ".join(words)
