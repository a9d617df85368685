"""Configs, presets, checkpoints and tokenizers, read from files on this machine."""

import json
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maiaray
from maiaray.errors import InputError
from maiaray.models.checkpoint import Checkpoint
from maiaray.models.presets import load_preset
from maiaray.models.rope import Rope
from maiaray.models.source import fetch_model, load_config
from maiaray.models.tensors import all_sources, count_parameters
from maiaray.models.tokenizer import TextCodec

FIXTURES = Path(__file__).parent / "fixtures"
TINY_MODELS = sorted(path.parent.name for path in FIXTURES.glob("*/facts.json"))
EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 180000\n"
ABSENT = object()
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
FP8 = {"quant_method": "fp8"}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_json(path, **changes):
    values = read_json(path) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))
    return path


def open_checkpoint(folder):
    return Checkpoint.open(folder, load_config(folder))


def read(folder, name, checkpoint=None):
    source = next(each for each in all_sources(load_config(folder)) if each.name == name)
    return (checkpoint or open_checkpoint(folder)).read(source)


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
        assert count_parameters(config) == facts["parameters"]
        assert frequencies.dtype == np.float32
        np.testing.assert_allclose(frequencies, facts["inverse_frequencies"], rtol=1e-6)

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
        assert not config.windowed

    @pytest.mark.parametrize(
        ("changes", "layers"),
        [
            (MISTRAL | {"sliding_window": 511}, {0, 1}),
            (MISTRAL | {"max_position_embeddings": 5000}, {0, 1}),
            (
                QWEN | {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1},
                {1},
            ),
            (
                MISTRAL
                | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
                {0},
            ),
        ],
    )
    def test_where_a_window_applies(self, tied, changes, layers):
        config = load_config(edit_json(tied / "config.json", **changes))
        assert (config.windowed, config.window) == (layers, changes.get("sliding_window", 4096))

    def test_yarn_extends_the_context(self, tied):
        yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
        assert load_config(edit_json(tied / "config.json", rope_scaling=yarn)).max_context == 2048

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"scoring_func": "softmax"}, "`scoring_func`"),
            ({"topk_method": "greedy"}, "`topk_method`"),
            ({"moe_layer_freq": 2}, "`moe_layer_freq`"),
            ({"attention_bias": True}, "`attention_bias`"),
            ({"n_group": 5}, "`n_group`"),
            ({"num_experts_per_tok": 13}, "`num_experts_per_tok`.*1 to 12"),
            ({"mlp_bias": True}, "`mlp_bias`"),
            ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme"),
            ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt"),
            ({"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}, "scale_fmt"),
            ({"quantization_config": FP8 | {"weight_block_size": [128]}}, "two lengths"),
            ({"quantization_config": FP8 | {"ignored_layers": ["o_proj"]}}, "leaves out .*o_proj"),
        ],
    )
    def test_an_expert_models_variants_are_refused_by_name(self, tmp_path, changes, message):
        path = shutil.copy(FIXTURES / "deepseek-v3" / "config.json", tmp_path / "config.json")
        with pytest.raises(InputError, match=message):
            load_config(edit_json(path, **changes))

    def test_a_config_may_leave_out_what_is_never_narrowed(self, tmp_path):
        path = shutil.copy(FIXTURES / "deepseek-v3" / "config.json", tmp_path / "config.json")
        skipped = ["lm_head", "model.layers.1.mlp.gate", "model.layers.*.input_layernorm"]
        config = load_config(
            edit_json(path, quantization_config=FP8 | {"modules_to_not_convert": skipped})
        )
        assert config.narrowing.names() == {"weights": "fp8", "activations": "mxfp8", "kv": "bf16"}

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
            (MISTRAL | {"attention_bias": True}, "`attention_bias`"),
            ({"is_causal": False}, "`is_causal`"),
            ({"final_logit_softcapping": 30}, "`final_logit_softcapping`"),
            ({"sliding_window": 16}, "`sliding_window` is 16"),
            ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
            ({"layer_types": ["full_attention"]}, "a list of 2"),
            ({"rope_interleaved": True}, "`rope_interleaved`"),
            ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
            ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "parameters.partial_rotary"),
            ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "`rope_scaling.type`.*dynamic"),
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
            ("[" * 100_000, "nested more than 64 levels"),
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
            ("llama-3.2-1b", 1_235_814_400),
            ("llama-3.2-3b", 3_212_749_824),
            ("mistral-7b", 7_248_023_552),
            ("qwen2.5-72b", 72_706_203_648),
            ("qwen3-8b", 8_190_735_360),
            ("qwen3-32b", 32_762_123_264),
            ("qwen3-30b-a3b", 30_532_122_624),
            ("qwen3-235b-a22b", 235_093_634_560),
            ("mixtral-8x7b", 46_702_792_704),
            ("mixtral-8x22b", 140_620_634_112),
            ("granite-3.1-1b-a400m", 1_334_628_352),
            ("granite-3.1-3b-a800m", 3_298_793_472),
            ("deepseek-v3", 671_026_404_352),
            ("gpt-oss-20b", 20_914_757_184),
            ("gpt-oss-120b", 116_829_156_672),
        ],
    )
    def test_presets_have_their_published_sizes(self, name, parameters):
        assert count_parameters(load_config(name)) == parameters

    def test_the_qwen_preset_has_the_matrices_of_the_paper(self):
        shapes = {each.name: each.shape for each in all_sources(load_config("qwen2.5-7b"))}
        del shapes[EMBEDDING]
        assert sum(2 * s[0] * s[1] for s in shapes.values() if len(s) == 2) == 14_139_654_144

    def test_the_smollm2_preset_is_the_real_model(self, smollm2):
        assert load_config(smollm2) == load_preset("smollm2-135m")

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
        sources, checkpoint = (
            list(all_sources(load_config(FIXTURES / name))),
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
