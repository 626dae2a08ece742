"""However a real checkpoint is altered, it loads or is refused by name, at a bounded cost."""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import event, given
from hypothesis import strategies as st

from fp4serve_kernels._moe.layer import check_layer
from fp4serve_proto.checkpoints.reader.errors import ValidationErrors
from fp4serve_proto.checkpoints.reader.loader import check_values, read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions, Partition, StatedActivation
from fp4serve_proto.checkpoints.reader.plan import make_plan
from fp4serve_server.models.checkpoints import report
from fp4serve_server.models.checkpoints.fingerprints import compute_fingerprints
from tests.checkpoints.meters import cpu_limit, python_bytes, tensor_bytes
from tests.checkpoints.mutations import (
    alter_bytes,
    alter_json,
    alter_tensors,
    copy_of_one,
    encode,
    lay_out,
    write,
)

one = st.sampled_from
flags = st.builds(
    LoadOptions,
    layers=one([None, None, None, [range(2)], [range(1, 10**20)]]),
    experts=one([None, range(1, 3), range(1)]),
    quantize=one([True, True, False]),
    activations=one(["auto", "auto", "16bit", "fp4"]),
    layer_partition=one([Partition(), Partition(), Partition(), Partition(1, 2)]),
    expert_partition=one([Partition(), Partition(), Partition(2, 3)]),
    revision=st.none(),
    expert_activation=one([None, None, None, StatedActivation("swiglu")]),
    has_fp4_tensor_cores=st.booleans(),
)


def plan_within(size, folder, options):
    plans = []
    peaks = (python_bytes(lambda: plans.append(make_plan(str(folder), options))) for _ in range(2))
    assert any(peak < (1 << 20) + 8 * size for peak in peaks)
    return plans[0]


def read_within(size, plan, options):
    """Return the faults in the values, on which `serve` and `inspect` have to agree."""
    served, inspected = ValidationErrors(), ValidationErrors()

    def read():
        for layer in plan.layers:
            with served.collect():
                source = check_layer(read_layer(layer), options.activations)
                assert source.down.shape == (len(layer.experts), *layer.shape.extents(["down"]))
                assert (source.input_scales is not None) == (layer.activations == "fp4")
            with inspected.collect():
                check_values(layer)

    assert tensor_bytes(read) < 4 * size  # It is read twice, and kept once.
    assert served == inspected
    return served


def check_nothing_is_left_out(layer, names):
    used = {it.name.partition("[")[0] for m in layer.matrices for kind in m[1:] for it in kind}
    own = {name for name in names if name.startswith(f"{layer.name}.")}
    assert all(re.search("input_.*scale|shared_expert", name) for name in own - used)


def check(files, names, options):
    size, opened, open_path = sum(map(len, files.values())), [], Path.open

    def spy(path, *arguments, **keywords):
        opened.append(os.path.normpath(path))
        return open_path(path, *arguments, **keywords)

    with tempfile.TemporaryDirectory() as parent:
        folder = write(files, parent)
        with mock.patch.object(Path, "open", spy), cpu_limit(10):
            plan = plan_within(size, folder, options)
            faults = [*plan.faults, *read_within(size, plan, options)]
            if options.is_partial and not faults:
                with plan.faults.collect():
                    assert compute_fingerprints(plan.files)
                faults += plan.faults
            told = [" ".join(pair) for pair in (*report.served(plan), *report.skipped(plan))]

    assert opened
    assert all(path.startswith(f"{folder}/") for path in opened)
    for line in [*faults, *plan.warnings, *told]:
        assert line.isprintable()
        assert len(line) < 2000
    subjects = [str(folder), *files, ".experts", "--layers", "--shards", *filter(None, names)]
    assert all(any(subject in fault for subject in subjects) for fault in faults), faults
    assert faults or plan.layers
    if not faults and options.experts is None and options.expert_partition == Partition():
        for layer in plan.layers:
            check_nothing_is_left_out(layer, names)
    event(" ".join(re.findall(r"(?<= )[a-zA-Z]+(?= )", faults[0])[:5]) if faults else "loads")


@given(st.data(), flags)
def test_any_configs_index_and_tensors_in_valid_files(data, options):
    configs, tensors = copy_of_one(data.draw)
    in_json, in_tensors = data.draw(one([(1, 0), (0, 1), (3, 0), (0, 2), (1, 1)]))
    for _ in range(in_tensors):
        alter_tensors(data.draw, tensors)
    documents, bodies = lay_out(configs, tensors, data.draw(st.booleans()))
    for _ in range(in_json):
        alter_json(data.draw, documents[data.draw(one(sorted(documents.keys() - bodies)))])
    check(encode(documents, bodies), tensors, options)


@given(st.data(), flags)
def test_any_damage_to_a_header_or_to_a_files_bytes(data, options):
    configs, tensors = copy_of_one(data.draw)
    documents, bodies = lay_out(configs, tensors, data.draw(st.booleans()))
    if in_header := data.draw(st.booleans()):
        alter_json(data.draw, documents[data.draw(one(sorted(bodies)))])
    files = encode(documents, bodies)
    for _ in range(0 if in_header else data.draw(st.integers(1, 2))):
        file = data.draw(one(sorted(bodies)) | one(sorted(files)))
        files[file] = alter_bytes(data.draw, files[file])
    check(files, tensors, options)
