"""Special tokens, token types and truncation, against the `tokenizers` library's own."""

from itertools import product

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tgi_py.front.text.input_layout import InputLayout, longest_first

PROCESSORS = {
    "bert": processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0)),
    "roberta": processors.RobertaProcessing(("[SEP]", 1), ("[CLS]", 0)),
    "end only": processors.TemplateProcessing("$A [SEP]", "$A $B:1 [SEP]:1", [("[SEP]", 1)]),
    "none": processors.ByteLevel(),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_pair_is_laid_out_and_cut_as_the_library_does(name):
    words = ["[CLS]", "[SEP]", *"abcdefghij"]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}))
    tokenizer.pre_tokenizer, tokenizer.post_processor = (
        pre_tokenizers.Whitespace(),
        PROCESSORS[name],
    )
    layout = InputLayout.of(tokenizer.encode("a", "a"))
    for first, second, max_length in product(range(1, 10), range(1, 10), (8, 11)):
        tokenizer.enable_truncation(max_length)
        expected = tokenizer.encode(" ".join(words[2:][:first]), " ".join(words[2:][:second]))
        kept = longest_first([first, second], max_length - layout.num_special)
        assert layout.fill([range(2, 2 + n) for n in kept]) == (expected.ids, expected.type_ids)
