"""Weights, read from files on this machine."""

import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maiaray
from maiaray.errors import InputError
from maiaray.models.loading.checkpoint import Checkpoint
from maiaray.models.loading.source import load_config
from tests.helpers.model_files import EMBEDDING, LFS_POINTER, TINY_MODELS, edit_json
from tests.helpers.paths import FIXTURES

UP = "model.layers.1.mlp.up_proj.weight"


def open_checkpoint(folder):
    return Checkpoint.open(folder, load_config(folder))


def read(folder, name, checkpoint=None):
    source = next(each for each in load_config(folder).sources() if each.name == name)
    return (checkpoint or open_checkpoint(folder)).read(source)


class TestCheckpoint:
    @pytest.mark.parametrize("name", TINY_MODELS)
    def test_every_stored_tensor_is_needed_and_read(self, name):
        stored = {}
        for path in (FIXTURES / name).glob("*.safetensors"):
            stored |= load_file(path)
        sources, checkpoint = (
            list(load_config(FIXTURES / name).sources()),
            open_checkpoint(FIXTURES / name),
        )
        assert stored.keys() == {each.name for each in sources}
        for tensor, values in stored.items():
            parts = [checkpoint.read(each).ravel() for each in sources if each.name == tensor]
            assert sorted(np.concatenate(parts).tolist()) == sorted(values.ravel().tolist())

    @pytest.mark.parametrize("dtype", [np.float16, np.float32])
    def test_wider_floats_give_what_bf16_does(self, tied, dtype):
        def logits():
            options = {"prompt_tokens": [3, 4], "top_logits": 3, "actors": "none"}
            return maiaray.generate(tied, max_new_tokens=1, **options).top_logits

        expected, tensors = logits(), load_file(tied / "model.safetensors")
        # Less than half of BF16's last place, so that it rounds away.
        tensors[UP] = (tensors[UP].astype(np.float32) * (1 + 2**-10)).astype(dtype)
        save_file(tensors, tied / "model.safetensors")
        assert logits() == expected

    @pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
    def test_a_tensor_in_fp8_is_read_with_its_scale(self, tied, scale):
        tensors = load_file(tied / "model.safetensors")
        tensors[UP] = tensors[UP].astype(ml_dtypes.float8_e4m3fn)
        save_file(tensors, tied / "model.safetensors")
        with pytest.raises(InputError, match=r"lacks the tensor .*up_proj\.weight_scale"):
            open_checkpoint(tied)
        tensors[UP.replace("weight", scale)] = np.array([3], np.float32)
        save_file(tensors, tied / "model.safetensors")
        np.testing.assert_array_equal(read(tied, UP), tensors[UP].astype(np.float32) * 3)

    @pytest.mark.parametrize("stored_name", [EMBEDDING, "lm_head.weight"])
    def test_tied_embeddings_go_by_either_name(self, tied, stored_name):
        tensors = load_file(tied / "model.safetensors")
        tensors[stored_name] = tensors.pop(EMBEDDING)
        save_file(tensors, tied / "model.safetensors")
        np.testing.assert_array_equal(read(tied, EMBEDDING), tensors[stored_name])

    def test_a_pickled_checkpoint_is_small_and_works_in_another_directory(self, tied, monkeypatch):
        monkeypatch.chdir(tied)
        checkpoint = open_checkpoint(Path())
        values, pickled = read(tied, UP, checkpoint), pickle.dumps(checkpoint)
        monkeypatch.chdir(tied.parent)
        np.testing.assert_array_equal(read(tied, UP, pickle.loads(pickled)), values)
        assert len(pickled) < values.nbytes

    @pytest.mark.parametrize("kept", [slice(0), slice(5), slice(300), slice(-1)])
    def test_a_truncated_file_is_refused(self, tied, kept):
        path = tied / "model.safetensors"
        path.write_bytes(path.read_bytes()[kept])
        with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
            open_checkpoint(tied)

    def test_an_lfs_pointer_is_recognised(self, tied):
        (tied / "model.safetensors").write_text(LFS_POINTER)
        with pytest.raises(InputError, match="git lfs pull"):
            open_checkpoint(tied)

    def test_pickled_weights_are_refused(self, tied):
        (tied / "model.safetensors").rename(tied / "pytorch_model.bin")
        with pytest.raises(InputError, match=r"pytorch_model\.bin.*never loaded"):
            open_checkpoint(tied)

    @pytest.mark.parametrize(
        ("pattern", "message"),
        [("model-00002-*", "00002-of-00003.safetensors is missing"), ("*.index.json", "neither")],
    )
    def test_a_missing_part_is_named(self, sharded, pattern, message):
        next(sharded.glob(pattern)).unlink()
        with pytest.raises(InputError, match=message):
            open_checkpoint(sharded)

    def test_parts_that_overlap_are_refused(self, sharded):
        shutil.copy(*sorted(sharded.glob("*.safetensors"))[:2])
        with pytest.raises(InputError, match="not parts of one checkpoint"):
            open_checkpoint(sharded)

    @pytest.mark.parametrize("path", ["../tied/model.safetensors", "{}/model.safetensors", "..\\a"])
    def test_an_index_cannot_leave_its_folder(self, sharded, tied, path):
        edit_json(sharded / "model.safetensors.index.json", weight_map={UP: path.format(tied)})
        with pytest.raises(InputError, match="not a file inside"):
            open_checkpoint(sharded)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight and 8 more"),
            ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
            ({"intermediate_size": 100}, r"gate_proj.*\[101, 72\].*\[100, 72\]"),
        ],
    )
    def test_weights_must_fit_the_config(self, tied, changes, message):
        edit_json(tied / "config.json", **changes)
        with pytest.raises(InputError, match=message):
            open_checkpoint(tied)

    def test_integer_weights_are_refused(self, tied):
        tensors = load_file(tied / "model.safetensors")
        save_file(tensors | {UP: np.zeros((101, 72), np.int8)}, tied / "model.safetensors")
        with pytest.raises(InputError, match=r"up_proj\.weight is stored as I8"):
            open_checkpoint(tied)
