"""Configs, presets, checkpoints and tokenizers, read from files on this machine."""

import json
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maiaray.errors import InputError
from maiaray.models import checkpoint as checkpoint_module
from maiaray.models.checkpoint import Checkpoint
from maiaray.models.presets import PRESETS
from maiaray.models.rope import Rope
from maiaray.models.source import fetch_model, load_config
from maiaray.models.tokenizer import TextCodec

FIXTURES = Path(__file__).parent / "fixtures"
TINY_MODELS = ["llama-tied", "llama3-rope", "qwen2-bias"]
EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 180000\n"
ABSENT = object()
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_json(path, **changes):
    values = read_json(path) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))
    return path


def open_checkpoint(folder):
    return Checkpoint.open(folder, load_config(folder))


@pytest.fixture
def tied(tmp_path):
    return shutil.copytree(FIXTURES / "llama-tied", tmp_path / "tied")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "llama3-rope", tmp_path / "sharded")


@pytest.fixture(scope="module")
def smollm2():
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False)


class TestConfig:
    @pytest.mark.parametrize("name", TINY_MODELS)
    def test_size_and_frequencies_are_those_of_transformers(self, name):
        config, facts = load_config(FIXTURES / name), read_json(FIXTURES / name / "facts.json")
        frequencies = config.rope.inverse_frequencies(config.head_dim)
        assert config.parameters == facts["parameters"]
        assert frequencies.dtype == np.float32
        np.testing.assert_allclose(frequencies, facts["inverse_frequencies"], rtol=3e-7)

    def test_old_and_new_spellings_agree(self, sharded):
        new = load_config(sharded)
        scaling = read_json(sharded / "config.json")["rope_parameters"]
        edit_json(
            sharded / "config.json",
            rope_parameters=ABSENT,
            rope_theta=scaling.pop("rope_theta"),
            rope_scaling=scaling,
            dtype=ABSENT,
            torch_dtype="bfloat16",
        )
        assert {load_config(sharded), new} == {new}
        assert new.rope == Rope(100.0, "llama3", 8.0, 1.0, 4.0, 48)

    def test_linear_scaling_slows_every_pair(self, tied):
        edit_json(tied / "config.json", rope_scaling={"type": "linear", "factor": 4})
        frequencies = load_config(tied).rope.inverse_frequencies(8)
        np.testing.assert_allclose(frequencies, [0.25, 0.025, 0.0025, 0.00025], rtol=3e-7)

    def test_heads_of_an_early_llama_are_derived(self, tied):
        edit_json(tied / "config.json", head_dim=ABSENT, num_key_value_heads=ABSENT)
        config = load_config(tied)
        assert (config.kv_heads, config.head_dim) == (9, 8)

    @pytest.mark.parametrize(
        "changes",
        [
            MISTRAL | {"sliding_window": None},
            MISTRAL | {"sliding_window": 512},
            QWEN | {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 0},
            QWEN | {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2},
        ],
    )
    def test_a_window_that_never_applies_is_accepted(self, tied, changes):
        config = load_config(edit_json(tied / "config.json", **changes))
        assert config.family == changes["model_type"]
        assert config.qkv_bias == (config.family == "qwen2")

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"model_type": "nemotron_h", "architectures": ["NemotronH"]}, "NemotronH.*LlamaFor"),
            ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification.*not supp"),
            ({"model_type": "gemma"}, "gemma.*not supported"),
            ({"model_type": ABSENT, "architectures": ABSENT}, "not a model's config"),
            ({"quantization_config": {"quant_method": "awq"}}, "`quantization_config`.*awq"),
            ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "`auto_map`"),
            ({"dtype": "int8"}, "`dtype`.*int8"),
            ({"hidden_act": "gelu"}, "`hidden_act`.*gelu"),
            ({"mlp_bias": True}, "`mlp_bias`"),
            ({"attention_bias": True}, "`attention_bias`"),
            ({"is_causal": False}, "`is_causal`"),
            (MISTRAL | {"sliding_window": 511}, "`sliding_window` is 511"),
            (MISTRAL, "`sliding_window` is missing"),
            (
                QWEN | {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1},
                "`sliding_window` is 16",
            ),
            ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
            ({"rope_interleaved": True}, "`rope_interleaved`"),
            ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
            ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "parameters.partial_rotary"),
            ({"rope_scaling": {"type": "yarn", "factor": 4}}, "`rope_scaling.type`.*yarn"),
            ({"rope_scaling": {"factor": 4}}, "`rope_scaling.factor`"),
            ({"rope_scaling": {"type": "linear"}}, "`rope_scaling.factor` is missing"),
            ({"rope_scaling": LLAMA3 | {"mscale": 2}}, "`rope_scaling.mscale`"),
            ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "above `low_freq_factor`"),
            ({"rope_scaling": "linear"}, "`rope_scaling`.*an object"),
            ({"hidden_size": ABSENT}, "`hidden_size` is missing"),
            ({"hidden_size": "72"}, '`hidden_size` is "72"'),
            ({"hidden_size": 70, "head_dim": None}, "`hidden_size` is 70"),
            ({"num_hidden_layers": True}, "`num_hidden_layers` is true"),
            ({"num_hidden_layers": 10**9}, "`num_hidden_layers`.*1 to 1,024"),
            ({"vocab_size": 0}, "`vocab_size` is 0"),
            ({"num_key_value_heads": 2}, "divisor of the 9"),
            ({"head_dim": 7}, "`head_dim` is 7"),
            ({"rms_norm_eps": float("nan")}, "`rms_norm_eps` is NaN"),
            ({"tie_word_embeddings": "false"}, "true or false"),
            ({"eos_token_id": [2, "</s>"]}, "`eos_token_id`"),
        ],
    )
    def test_refusals_name_the_cause(self, tied, changes, message):
        with pytest.raises(InputError, match=rf"config\.json.*{message}"):
            load_config(edit_json(tied / "config.json", **changes))

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ('{"model_type": "lla', "not valid JSON.*line 1"),
            ("[" * 100_000, "not valid JSON"),
            ("[1]", "a JSON object"),
            (LFS_POINTER, "git lfs pull"),
        ],
        ids=["cut", "nested", "list", "pointer"],
    )
    def test_a_damaged_file_is_explained(self, tied, text, message):
        (tied / "config.json").write_text(text)
        with pytest.raises(InputError, match=message):
            load_config(tied)

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_config_may_have_any_name_and_encoding(self, tied, encoding):
        path = tied / "my model.txt"
        path.write_text((tied / "config.json").read_text(), encoding=encoding)
        assert load_config(str(path)) == load_config(tied)

    def test_the_generation_config_decides_the_end_tokens(self, tied):
        edit_json(tied / "config.json", eos_token_id=0)
        (tied / "generation_config.json").write_text("{}")
        assert load_config(tied).end_tokens == (0,)
        edit_json(tied / "generation_config.json", eos_token_id=[5, 7])
        assert load_config(tied).end_tokens == (5, 7)


class TestNames:
    @pytest.mark.parametrize(
        ("name", "parameters"),
        [
            ("smollm2-135m", 134_515_008),
            ("llama-3.1-8b", 8_030_261_248),
            ("Llama-3.1-70B", 70_553_706_496),
            ("llama-3.1-405b", 405_853_388_800),
        ],
    )
    def test_presets_have_their_published_sizes(self, name, parameters):
        assert load_config(name).parameters == parameters

    def test_the_qwen_preset_has_the_matrices_of_the_paper(self):
        shapes = load_config("qwen2.5-7b").tensor_shapes()
        del shapes[EMBEDDING]
        assert sum(2 * s[0] * s[1] for s in shapes.values() if len(s) == 2) == 14_139_654_144

    def test_the_smollm2_preset_is_the_real_model(self, smollm2):
        assert load_config(smollm2) == PRESETS["smollm2-135m"]

    def test_a_folder_wins_over_a_preset_of_the_same_name(self, tied, monkeypatch):
        monkeypatch.chdir(tied.rename(tied.with_name("smollm2-135m")).parent)
        assert load_config("smollm2-135m").width == 72

    @pytest.mark.parametrize(
        ("model", "message"),
        [
            ("qwen25-7b", "Did you mean the preset qwen2.5-7b"),
            ("bert", "The presets are smollm2-135m"),
            ("", "empty"),
            ("./absent", "does not exist"),
            ("configs/absent.json", "does not exist"),
            ("~nobody-at-all/model", "does not exist"),
            (Path("models/absent"), "does not exist"),
            ("https://huggingface.co/owner/model", "is a URL"),
            (FIXTURES, "has no config.json"),
            (FIXTURES / "llama-tied" / "model.safetensors", "holds weights"),
        ],
    )
    def test_a_wrong_name_is_explained(self, model, message):
        with pytest.raises(InputError, match=message):
            load_config(model)

    def test_weights_cannot_come_from_a_preset_or_a_config(self, tied):
        with pytest.raises(InputError, match=r"no weights.*HuggingFaceTB/SmolLM2"):
            fetch_model("smollm2-135m", progress=False)
        with pytest.raises(InputError, match="is a single file"):
            fetch_model(tied / "config.json", progress=False)
        (tied / "model.safetensors").unlink()
        with pytest.raises(InputError, match="has no weights"):
            fetch_model(tied, progress=False)


class TestCheckpoint:
    @pytest.mark.parametrize("name", TINY_MODELS)
    def test_every_stored_tensor_is_needed_and_read(self, name):
        stored = {}
        for path in (FIXTURES / name).glob("*.safetensors"):
            stored |= load_file(path)
        assert stored.keys() == load_config(FIXTURES / name).tensor_shapes().keys()
        checkpoint = open_checkpoint(FIXTURES / name)
        for tensor, values in stored.items():
            np.testing.assert_array_equal(checkpoint.read(tensor), values, strict=True)

    @pytest.mark.parametrize(
        "rows", [slice(3, 40), slice(90, 128), slice(101, 101), slice(-5, None)]
    )
    @pytest.mark.parametrize("columns", [slice(None), slice(7, 8), slice(72, 96), slice(1, 72, 3)])
    def test_shards_are_cut_as_numpy_cuts_them(self, rows, columns):
        stored = load_file(FIXTURES / "llama-tied" / "model.safetensors")
        shard = open_checkpoint(FIXTURES / "llama-tied").read(UP, rows, columns)
        np.testing.assert_array_equal(shard, stored[UP][rows, columns], strict=True)

    def test_a_vector_is_cut_by_rows_only(self, tied):
        checkpoint, name = open_checkpoint(tied), "model.norm.weight"
        assert checkpoint.read(name, slice(8, 16)).tolist() == checkpoint.read(name)[8:16].tolist()
        with pytest.raises(ValueError, match="no columns"):
            checkpoint.read(name, columns=slice(8, 16))

    @pytest.mark.parametrize("dtype", [np.float16, np.float32])
    def test_wider_floats_round_to_nearest_even(self, tied, dtype):
        tensors = load_file(tied / "model.safetensors")
        tensors[UP] = tensors[UP].astype(dtype)
        tensors[UP][0, :3] = [1 + 1 / 256, 1 + 3 / 256, 1 + 3 / 512]
        save_file(tensors, tied / "model.safetensors")
        values = open_checkpoint(tied).read(UP)
        assert values.dtype == ml_dtypes.bfloat16
        assert values[0, :3].tolist() == [1, 1 + 2 / 128, 1 + 1 / 128]

    @pytest.mark.parametrize("stored_name", [EMBEDDING, "lm_head.weight"])
    def test_tied_embeddings_go_by_either_name(self, tied, stored_name):
        tensors = load_file(tied / "model.safetensors")
        tensors[stored_name] = tensors.pop(EMBEDDING)
        save_file(tensors, tied / "model.safetensors")
        for name in (EMBEDDING, "lm_head.weight"):
            np.testing.assert_array_equal(open_checkpoint(tied).read(name), tensors[stored_name])

    def test_a_pickled_checkpoint_is_small_and_works_in_another_directory(self, tied, monkeypatch):
        monkeypatch.chdir(tied)
        checkpoint = open_checkpoint(Path())
        values, pickled = checkpoint.read(UP), pickle.dumps(checkpoint)
        monkeypatch.chdir(tied.parent)
        np.testing.assert_array_equal(pickle.loads(pickled).read(UP), values)
        assert len(pickled) < values.nbytes

    def test_the_real_model_is_mapped_once_for_all_reads(self, smollm2, monkeypatch):
        checkpoint, opened, real_open = open_checkpoint(smollm2), [], checkpoint_module.safe_open

        def counted_open(path, **options):
            opened.append(path)
            return real_open(path, **options)

        monkeypatch.setattr(checkpoint_module, "safe_open", counted_open)
        shards = [checkpoint.read(name, slice(2)) for name in load_config(smollm2).tensor_shapes()]
        assert (len(shards), len(opened)) == (272, 1)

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
            ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight and 8 more"),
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


class TestTokenizer:
    @pytest.fixture
    def folder(self, smollm2, tmp_path):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smollm2 / name, tmp_path / name)
        return tmp_path

    def test_the_reference_prompts_and_answers(self, smollm2):
        codec = TextCodec.open(smollm2)
        for case in read_json(FIXTURES / "SmolLM2-135M-Instruct.json"):
            assert codec.encode(case["prompt"]) == case["prompt_tokens"]
            assert codec.decode(case["tokens"]) == case["text"]

    def test_special_and_unused_ids_decode_to_nothing(self, smollm2):
        assert TextCodec.open(smollm2).decode([2591, 2, 60_000]) == " Earth"

    def test_truncation_and_padding_in_the_file_are_not_applied(self, folder):
        expected = TextCodec.open(folder).encode("one two three four")
        truncation = {
            "direction": "Right",
            "max_length": 2,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
        padding |= {"pad_id": 2, "pad_type_id": 0, "pad_token": "<|im_end|>"}
        edit_json(folder / "tokenizer.json", truncation=truncation, padding=padding)
        assert TextCodec.open(folder).encode("one two three four") == expected

    def test_the_real_chat_template(self, smollm2):
        codec = TextCodec.open(smollm2)
        assert codec.encode_chat("{{ 1 }} <é>") == codec.encode(
            "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging "
            "Face<|im_end|>\n<|im_start|>user\n{{ 1 }} <é><|im_end|>\n<|im_start|>assistant\n"
        )

    def test_the_first_token_is_added_once(self, folder):
        first = "<|im_start|>"
        text = {"Sequence": {"id": "A", "type_id": 0}}
        post_processor = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": first, "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {first: {"id": first, "ids": [1], "tokens": [first]}},
        }
        edit_json(folder / "tokenizer.json", post_processor=post_processor)
        edit_json(
            folder / "tokenizer_config.json",
            bos_token={"content": first},
            chat_template=[
                {"name": "tool_use", "template": "other"},
                {"name": "default", "template": "{{ bos_token + messages[0].content }}"},
            ],
        )
        codec = TextCodec.open(folder)
        assert codec.encode(" Earth") == codec.encode_chat(" Earth") == [1, 2591]

    def test_a_template_file_wins_and_has_the_helpers_of_transformers(self, folder):
        (folder / "chat_template.jinja").write_text(
            "  {% for m in messages %}\n"
            "{% generation %}{{ m.content | tojson }}{% endgeneration %}\n"
            "  {% break %}\n"
            "{% endfor %}\n"
            "{{ strftime_now('%Y') | length }}"
        )
        codec = TextCodec.open(folder)
        assert codec.decode(codec.encode_chat("<é>")) == '"<é>"4'

    @pytest.mark.parametrize(
        ("template", "message"),
        [
            (ABSENT, "has no chat template"),
            (7, "`chat_template` is 7"),
            ("{% if %}", "template.*failed"),
            ("{{ raise_exception('Needs a system turn') }}", "Needs a system turn"),
            ("{{ messages.__class__.__name__ }}", "unsafe"),
        ],
    )
    def test_a_bad_template_fails_only_chat(self, folder, template, message):
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        codec = TextCodec.open(folder)
        assert codec.encode(" Earth") == [2591]
        with pytest.raises(InputError, match=message):
            codec.encode_chat(" Earth")

    def test_undecodable_bytes_in_a_prompt_are_refused(self, smollm2):
        with pytest.raises(InputError, match="not valid UTF-8"):
            TextCodec.open(smollm2).encode("caf\udce9")

    def test_a_missing_or_damaged_tokenizer_is_explained(self, tied):
        assert not TextCodec.exists(tied)
        with pytest.raises(InputError, match="--prompt-tokens"):
            TextCodec.open(tied)
        (tied / "tokenizer.json").write_text('{"model": {')
        assert TextCodec.exists(tied)
        with pytest.raises(InputError, match="not a usable tokenizer"):
            TextCodec.open(tied)
