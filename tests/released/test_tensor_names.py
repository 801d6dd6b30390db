"""Checkpoints and quantized folders store tensors under their modules' names, so a renaming needs a migration."""

import json

import pytest
from released.make_tensor_names import NAMES, stored_names

from tutelage.engine.loading import load_for_serving
from tutelage.formats.hf_model import load_model
from tutelage.formats.hub import locate
from tutelage.models.lora import add_lora

RELEASED = json.loads(NAMES.read_text())


@pytest.mark.parametrize("family", RELEASED)
def test_a_family_has_the_tensor_names_of_the_released_version(tiny, family):
    assert stored_names(locate(tiny(family)), load_model, add_lora, load_for_serving) == RELEASED[family]
