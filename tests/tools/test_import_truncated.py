"""A folder whose writer has paused on another machine is not imported half-written."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file


@pytest.mark.parametrize("name", ["model-1.safetensors", "optimizer.pt", None])
def test_a_folder_comes_in_only_once_its_files_are_complete(site, name):
    site.policy(lustre={})
    (folder := site.folder / "checkpoint-1").mkdir()
    save_file({"w": torch.ones(100)}, folder / "model-1.safetensors", metadata={"format": "pt"})
    torch.save({"moment": torch.ones(100)}, folder / "optimizer.pt")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": "model-1.safetensors"}})
    )
    (folder / "other.safetensors").write_text("of a tool that only borrows the suffix")
    file = folder / (name or "model-1.safetensors")
    whole = file.read_bytes()
    if name:
        os.truncate(file, len(whole) - 30)
    else:
        file.unlink()
    refusal = site.cli("import", folder, "--settle", "1ms", status=1).stderr
    assert file.name in refusal and "--settle 0" in refusal and site.steps("lustre") == []
    file.write_bytes(whole)
    site.cli("import", folder, "--settle", "1ms")
    assert site.steps("lustre") == [1]
