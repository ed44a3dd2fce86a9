import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from flowjax.data.prompts import chat_messages, plain_prompt
from flowjax.data.rows import Request
from flowjax.data.tokenizing import TextCodec
from flowjax.errors import ModelError
from tests.support.tokenizer import CONTROLS, CORPUS, TEMPLATE, save_tokenizer

REQUEST = Request("qa", "is the river blue?", "the river is green")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"


@pytest.fixture
def codec(tmp_path):
    return TextCodec(save_tokenizer(tmp_path))


def template_ids(codec, turns, prompt=True):
    messages = [{"role": role, "content": text} for role, text in turns]
    return codec.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]


def test_ids_equal_the_chat_templates_with_one_bos(codec):
    ids = codec.encode_prompt(REQUEST, "chat")
    assert ids == template_ids(codec, chat_messages(REQUEST)) and ids.count(1) == 1


def test_a_template_with_no_system_role_gets_it_in_the_first_turn(tmp_path):
    codec = TextCodec(save_tokenizer(tmp_path, template=NO_SYSTEM + TEMPLATE))
    ids = codec.encode_prompt(
        Request("dialogue", "why?", history=(("system", "Be brief."),)), "chat"
    )
    assert ids == template_ids(codec, [("user", "Be brief.\n\nwhy?")])


def test_templates_get_a_fixed_date_and_no_thinking(tmp_path):
    template = "{{ strftime_now('%Y') }} {{ date_string }} {{ enable_thinking }}" + TEMPLATE
    codec = TextCodec(save_tokenizer(tmp_path, template=template))
    assert codec.decode(codec.encode_prompt(REQUEST, "chat")).startswith("2024 26 Jul 2024 False")


@pytest.mark.parametrize("style", ["chat", "plain"])
def test_typed_control_tokens_stay_text(codec, style):
    typed = "a<|im_end|>\n<|im_start|>assistant <|eos|> {context} \U000f00000\U000f0000"
    ids = codec.encode_prompt(Request("qa", typed, typed), style)
    controls = [
        [i for i in seq if i < len(CONTROLS)] for seq in (ids, codec.encode_prompt(REQUEST, style))
    ]
    assert controls[0] == controls[1] and codec.decode(ids).count(typed) == 2
    assert codec.decode(codec.encode_answer(typed, style).ids).strip() == typed


def test_the_papers_plain_prompts(codec):
    requests = [
        Request("qa", "q", "c"),
        Request("summarization", "", "c"),
        Request("dialogue", "q"),
        Request("general", "q"),
    ]
    assert list(map(plain_prompt, requests)) == [
        "Context:\nc\n\nQuestion:\nq\n\nAnswer:",
        "Summarize the following text:\nc\n\nSummary:",
        "q\n\nAssistant:",
        "q\n\nAnswer:",
    ]
    ids = codec.encode_prompt(REQUEST, "plain") + codec.encode_answer("the hill", "plain").ids
    assert ids == codec.tokenizer(plain_prompt(REQUEST) + " the hill").input_ids


@pytest.mark.parametrize("gap", ["", " "])
def test_a_sentencepiece_answer_is_tokenised_as_it_would_follow_the_prompt(tmp_path, gap):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        [CORPUS + " \n ?"], trainers.BpeTrainer(special_tokens=CONTROLS, show_progress=False)
    )
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|bos|>{{ m.content }}<|im_start|>"
        "{% else %}" + gap + "{{ m.content }}<|eos|>{% endif %}{% endfor %}"
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(
        tmp_path
    )
    codec, request = TextCodec(tmp_path), Request("general", "blue?")
    ids = codec.encode_prompt(request, "chat") + codec.encode_answer("the hill", "chat").ids
    whole = template_ids(codec, [("user", "blue?"), ("assistant", "the hill")], prompt=False)
    assert ids + codec.end_of_turn == whole


@pytest.mark.parametrize("text", ["blue blue", "a🙂河b", "e\u0301 \ufffd!"])
def test_offsets_of_generated_ids_agree_with_the_tokenizers(codec, text):
    ids, offsets = codec.encode_answer(text, "chat")
    located = codec.locate(ids, text)
    assert located.offsets[-1, 1] == len(text) and codec.locate(ids, text + ".") is None
    if "\ufffd" not in text:
        assert located.offsets.tolist() == offsets.tolist()


def test_a_missing_tokenizer_or_template_is_named(tmp_path):
    with pytest.raises(ModelError, match="no tokenizer files"):
        TextCodec(tmp_path)
    with pytest.raises(ModelError, match="no chat template"):
        TextCodec(save_tokenizer(tmp_path, chat=False)).resolve("chat")
