import pytest
import tokenizers
import transformers as hf
from tiny_models import VOCABULARY, tiny

TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[message.role] }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}w5{% endif %}"
)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A small Llama and its tokenizer, as the hub would have them. Token n is the word `wn`."""
    path = tmp_path_factory.mktemp("llama")
    tiny("llama").save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=TEMPLATE)
    tokenizer.save_pretrained(path)
    return path
