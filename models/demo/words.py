"""The tokenizer and text encoder. They are set, not trained: every position holds the prompt's known words."""

import torch
from scenes import COLOURS, SHAPES, Scenes
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

WIDTH = 16
_WORDS = (*COLOURS, *SHAPES)
_SYNONYMS = {
    "purple": ("violet",),
    "yellow": ("gold", "golden"),
    "ball": ("balls", "sphere", "circle", "disc", "orb"),
    "square": ("squares", "box", "cube", "block"),
    "ring": ("rings", "hoop", "donut", "doughnut"),
}
_POSITIONS = 512  # of a Wan prompt


def embed(scenes: Scenes, dropped: float) -> Tensor:
    """`[batch, 1, WIDTH]`: what the encoder gives for the captions, with each word left out at the rate `dropped`."""
    words = torch.stack([scenes.colour, scenes.shape + len(COLOURS)], 1)
    kept = torch.rand(words.shape, device=words.device) >= dropped
    bag = torch.zeros(len(words), WIDTH, device=words.device).scatter(1, words, kept.float())
    return torch.nn.functional.normalize(bag)[:, None] * WIDTH**0.5


def text_parts() -> tuple[PreTrainedTokenizerFast, UMT5EncoderModel]:
    meanings = {name: index for index, word in enumerate(_WORDS) for name in (word, *_SYNONYMS.get(word, ()))}
    vocabulary = {name: number for number, name in enumerate(("<pad>", "<unk>", *meanings))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    # The pipeline zeroes the positions that a prompt leaves empty, so unknown words fill them.
    core.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Prepend("_ " * _POSITIONS)])
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", truncation_side="left")

    config = UMT5Config(vocab_size=len(vocabulary), d_model=WIDTH, d_kv=WIDTH, d_ff=WIDTH, num_layers=1, num_heads=1)
    encoder = UMT5EncoderModel(config).requires_grad_(False)
    for name, weight in encoder.named_parameters():
        weight.fill_("layer_norm" in name)
    for name, index in meanings.items():
        encoder.shared.weight[vocabulary[name], index] = 0.1
    attention = encoder.encoder.block[0].layer[0].SelfAttention  # with no queries, it averages the positions
    attention.v.weight.copy_(torch.eye(WIDTH))
    attention.o.weight.copy_(8192 * torch.eye(WIDTH))
    return tokenizer, encoder.eval()
