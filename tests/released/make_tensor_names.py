"""Writes tensor_names.json. Run it from tests/ as `python -m released.make_tensor_names SRC`, with e6e4700's `src`."""

import json
import re
import sys
import tempfile
from pathlib import Path

from tiny import FAMILIES, make_model

NAMES = Path(__file__).with_name("tensor_names.json")
UNRELEASED = {"granite4", "granite4-h", "lfm2"}


def stored_names(source, load_model, add_lora, load_for_serving):
    """The tensors of a full run's checkpoint, of a LoRA run's, and of a quantized folder. * is any layer or expert."""

    def names(tensors):
        return " ".join(sorted({re.sub(r"\.\d+\.", ".*.", name) for name in tensors}))

    full = dict((model := load_model(source)).named_parameters())
    add_lora(model, 2, 0, [1])
    lora = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return {"full": names(full), "lora": names(lora), "int8": names(load_for_serving(source, "int8").state_dict())}


def main(released):
    with tempfile.TemporaryDirectory() as root:
        folders = {family: make_model(Path(root, family), family) for family in FAMILIES if family not in UNRELEASED}
        for name in [name for name in sys.modules if name.partition(".")[0] == "tutelage"]:
            del sys.modules[name]
        sys.path.insert(0, released)
        from tutelage.engine.assistant import load_for_serving
        from tutelage.lora import add_lora

        from tutelage.formats.hf_model import load_model
        from tutelage.formats.hub import locate

        functions = load_model, add_lora, load_for_serving
        names = {family: stored_names(locate(folder), *functions) for family, folder in folders.items()}
    NAMES.write_text(json.dumps(names, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
