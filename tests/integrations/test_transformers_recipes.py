"""`from_pretrained` refuses the same recipes as the server, though the server holds the experts."""

import re

import pytest

from tests.support.checkpoints import DATA
from tests.support.recipes import CONFIG, HADAMARD, MODEL, RECIPE, REFUSED, with_key

transformers = pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import from_pretrained  # noqa: E402


def test_a_key_is_refused_by_its_path(serve, address, tmp_path):
    serve(DATA / MODEL)
    for number, (file, path, value) in enumerate(REFUSED):
        with pytest.raises(ValueError, match="^" + re.escape(f"{file} has {path} = ")):
            from_pretrained(with_key(tmp_path / str(number), file, path, value), address)


@pytest.mark.parametrize("rotated", ["folder", "argument"])
def test_a_config_of_the_callers_own_hides_nothing(serve, address, tmp_path, rotated):
    serve(DATA / MODEL)
    folders = [with_key(tmp_path, CONFIG, f"{RECIPE}.rotation_config", HADAMARD), DATA / MODEL]
    folder, other = folders if rotated == "folder" else folders[::-1]
    with pytest.raises(ValueError, match="rotation_config"):
        from_pretrained(folder, address, config=transformers.AutoConfig.from_pretrained(other))
