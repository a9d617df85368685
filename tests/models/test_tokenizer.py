"""Tokenizers and chat templates."""

import shutil

import pytest

from maiaray.errors import InputError
from maiaray.models.loading.tokenizer import TextCodec
from tests.helpers.model_files import ABSENT, edit_json
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_json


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
