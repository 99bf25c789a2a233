"""Each preset's checkpoint as it is published, and a tiny stand-in for its folder.

The facts are from public copies of the Hub's config files, and where none was found from diffusers' conversion scripts,
which made these repositories; `docs/checkpoints.md` says which. A stand-in's index, scheduler and tokenizers are
written from those facts and not by `save_pretrained`, which would write what the installed libraries expect.
"""

import inspect
import io
import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import diffusers
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from tests import tiny, tiny_newer

WORDS = "a red fox trots through fresh snow and the cat sleeps on it by day"


@dataclass(frozen=True)
class Published:
    """`transformer` has the entries of the real config that set its size. `vae_stride` is (frames, pixels)."""

    repository: str
    index: dict
    scheduler: dict
    transformer: dict
    vae_stride: tuple
    stand_in: object
    flags: str = ""
    bf16_variant: tuple = field(default=())


def _index(pipeline, transformer, vae, scheduler, text, **more):
    own = {"transformer": transformer, "vae": vae, "scheduler": scheduler}
    parts = {name: ["diffusers", kind] for name, kind in own.items()}
    return {"_class_name": pipeline, **parts, **{name: ["transformers", kind] for name, kind in text.items()}, **more}


def _wan_index(pipeline="WanPipeline", transformer="WanTransformer3DModel", **more):
    text = {"text_encoder": "UMT5EncoderModel", "tokenizer": "T5TokenizerFast"}
    return _index(pipeline, transformer, "AutoencoderKLWan", "UniPCMultistepScheduler", text, **more)


def _unipc(shift):
    return {"flow_shift": shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction", "solver_order": 2}


def _size(layers, heads, head_dim=128, **more):
    return {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_dim, **more}


_EULER, _ABSENT = "FlowMatchEulerDiscreteScheduler", [None, None]
_T5 = {"text_encoder": "T5EncoderModel", "tokenizer": "T5Tokenizer"}
_LLAMA = {"tokenizer": "LlamaTokenizerFast", "text_encoder_2": "CLIPTextModel", "tokenizer_2": "CLIPTokenizer"}
_CLIP_IMAGES = ["transformers", "CLIPImageProcessor"]
_SECOND = ["diffusers", "WanTransformer3DModel"]
_SMALL, _LARGE = _size(30, 12, ffn_dim=8960, in_channels=16), _size(40, 40, ffn_dim=13824, in_channels=16)
_HUNYUAN = _size(20, 24, num_single_layers=40, in_channels=16, patch_size=2)
_MANY_HEADS = {"num_attention_heads": 13, "attention_head_dim": 12}  # what tells a 14B model from a 1.3B one


def _wan_i2v():
    pipe = tiny.wan_i2v(**_MANY_HEADS, added_kv_proj_dim=13 * 12)
    pipe.image_encoder = transformers.CLIPVisionModelWithProjection(pipe.image_encoder.config)
    return pipe


def _hunyuan15():
    pipe = tiny.hunyuan15()
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLTextConfig(**tiny._LANGUAGE, num_key_value_heads=1, rope_scaling=rope)
    pipe.text_encoder = transformers.Qwen2_5_VLTextModel(config)
    return pipe


def _kandinsky5():
    pipe = tiny_newer.kandinsky5()
    pipe.text_encoder.resize_token_embeddings(_TRAINED_WORDS, mean_resizing=False)
    return pipe


def _minimax_h3():
    pipe = tiny_newer.minimax_h3()
    for name in ("vision_start", "vision_end", "image"):
        token = f"<|{name.replace('image', 'image_pad')}|>"
        setattr(pipe.text_encoder.config, f"{name}_token_id", _QWEN_SPECIAL.index(token))
    return pipe


def _ltx2(repository, switches, **more):
    stand_in = partial(tiny_newer.ltx2, later=bool(switches))
    text = {"text_encoder": "Gemma3ForConditionalGeneration", "tokenizer": "GemmaTokenizerFast"}
    index = _index(
        "LTX2Pipeline", "LTX2VideoTransformer3DModel", "AutoencoderKLLTX2Video", _EULER, text,
        audio_vae=["diffusers", "AutoencoderKLLTX2Audio"], connectors=["ltx2", "LTX2TextConnectors"],
        vocoder=["ltx2", "LTX2Vocoder"], **more,
    )  # fmt: skip
    size = _size(48, 32, in_channels=128, out_channels=128, patch_size=1, **switches)
    return Published(repository, index, _LTX_SCHEDULER, size, (8, 32), stand_in, "--frames 9 --height 64 --width 64")


def _modular(repository, index):
    """Each component's entry also says where it is loaded from."""
    place = {"pretrained_model_name_or_path": repository, "variant": None, "revision": None}
    return {
        name: [*entry, {"type_hint": entry, "subfolder": name, **place}] if isinstance(entry, list) else entry
        for name, entry in index.items()
    }


_TRAINED_WORDS = 400
_LTX_SCHEDULER = {
    "shift": 1.0, "use_dynamic_shifting": True, "base_shift": 0.95, "max_shift": 2.05,
    "base_image_seq_len": 1024, "max_image_seq_len": 4096, "shift_terminal": 0.1,
}  # fmt: skip
_H3 = _index(
    "MiniMaxH3ModularPipeline", "MiniMaxH3Transformer3DModel", "AutoencoderKLMiniMaxH3", "MiniMaxH3Scheduler",
    {
        "text_encoder": "Qwen3VLForConditionalGeneration", "tokenizer": "Qwen2TokenizerFast",
        "processor": "Qwen3VLProcessor",
    },
    transformer_ref=["diffusers", "MiniMaxH3Transformer3DModel"], audio_scheduler=["diffusers", "MiniMaxH3Scheduler"],
    audio_vae=["diffusers", "AutoencoderKLMiniMaxH3Audio"], _blocks_class_name="MiniMaxH3Blocks",
)  # fmt: skip

PUBLISHED = {
    "wan2.1-1.3b": Published("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", _wan_index(), _unipc(3.0), _SMALL, (4, 8), tiny.wan),
    "wan2.1-14b": Published(
        "Wan-AI/Wan2.1-T2V-14B-Diffusers", _wan_index(), _unipc(3.0), _LARGE, (4, 8), lambda: tiny.wan(**_MANY_HEADS)
    ),
    "wan2.1-i2v-14b": Published(
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
        _wan_index(
            "WanImageToVideoPipeline",
            image_encoder=["transformers", "CLIPVisionModelWithProjection"], image_processor=_CLIP_IMAGES,
        ),
        _unipc(5.0), {**_LARGE, "in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}, (4, 8),
        _wan_i2v, "--image a.png",
    ),
    "wan2.1-vace-1.3b": Published(
        "Wan-AI/Wan2.1-VACE-1.3B-diffusers", _wan_index("WanVACEPipeline", "WanVACETransformer3DModel"), _unipc(3.0),
        {**_SMALL, "vace_layers": (0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28)}, (4, 8),
        tiny.wan_vace, "--image a.png",
    ),
    "wan2.1-vace-14b": Published(
        "Wan-AI/Wan2.1-VACE-14B-diffusers", _wan_index("WanVACEPipeline", "WanVACETransformer3DModel"), _unipc(3.0),
        {**_LARGE, "vace_layers": (0, 5, 10, 15, 20, 25, 30, 35)}, (4, 8),
        lambda: tiny.wan_vace(**_MANY_HEADS), "--video clip.mp4",
    ),
    "wan2.2-a14b": Published(
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers", _wan_index(transformer_2=_SECOND, boundary_ratio=0.875), _unipc(3.0),
        _LARGE, (4, 8), tiny.wan22,
    ),
    "wan2.2-i2v-a14b": Published(
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        _wan_index(
            "WanImageToVideoPipeline",
            transformer_2=_SECOND, boundary_ratio=0.9, image_encoder=_ABSENT, image_processor=_ABSENT,
        ),
        _unipc(3.0), {**_LARGE, "in_channels": 36}, (4, 8), lambda: tiny.wan22(in_channels=36), "--image a.png",
    ),
    "wan2.2-5b": Published(
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        _wan_index(transformer_2=_ABSENT, boundary_ratio=None, expand_timesteps=True),
        _unipc(5.0), _size(30, 24, ffn_dim=14336, in_channels=48, out_channels=48), (4, 16), tiny.wan_ti2v,
    ),
    "hunyuan": Published(
        "hunyuanvideo-community/HunyuanVideo",
        _index(
            "HunyuanVideoPipeline", "HunyuanVideoTransformer3DModel", "AutoencoderKLHunyuanVideo", _EULER,
            {**_LLAMA, "text_encoder": "LlamaModel"},
        ),
        {"shift": 7.0}, _HUNYUAN, (4, 8), tiny.hunyuan,
    ),
    "hunyuan-i2v": Published(
        "hunyuanvideo-community/HunyuanVideo-I2V",
        _index(
            "HunyuanVideoImageToVideoPipeline", "HunyuanVideoTransformer3DModel", "AutoencoderKLHunyuanVideo", _EULER,
            {**_LLAMA, "text_encoder": "LlavaForConditionalGeneration"}, image_processor=_CLIP_IMAGES,
        ),
        {"shift": 7.0}, {**_HUNYUAN, "image_condition_type": "token_replace"}, (4, 8),
        tiny.hunyuan_i2v, "--image a.png",
    ),
    "hunyuan1.5": Published(
        "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
        _index(
            "HunyuanVideo15Pipeline", "HunyuanVideo15Transformer3DModel", "AutoencoderKLHunyuanVideo15", _EULER,
            {
                "text_encoder": "Qwen2_5_VLTextModel", "tokenizer": "Qwen2TokenizerFast",
                "text_encoder_2": "T5EncoderModel", "tokenizer_2": "ByT5Tokenizer",
            },
            guider=["diffusers", "ClassifierFreeGuidance"],
        ),
        {"shift": 5.0}, _size(54, 16, in_channels=65, out_channels=32, patch_size=1), (4, 16), _hunyuan15,
    ),
    "mochi": Published(
        "genmo/mochi-1-preview", _index("MochiPipeline", "MochiTransformer3DModel", "AutoencoderKLMochi", _EULER, _T5),
        {"shift": 1.0, "invert_sigmas": True}, _size(48, 24, in_channels=12, patch_size=2), (6, 8),
        tiny.mochi, "--frames 7", bf16_variant=("transformer", "vae"),
    ),
    "cogvideox": Published(
        "THUDM/CogVideoX-5b",
        _index(
            "CogVideoXPipeline", "CogVideoXTransformer3DModel", "AutoencoderKLCogVideoX", "CogVideoXDDIMScheduler", _T5
        ),
        {
            "prediction_type": "v_prediction", "timestep_spacing": "trailing", "snr_shift_scale": 1.0,
            "rescale_betas_zero_snr": True, "clip_sample": False,
        },
        _size(42, 48, 64, in_channels=16, patch_size=2, use_rotary_positional_embeddings=True), (4, 8),
        tiny.cogvideox, "--frames 9",
    ),
    "ltx": Published(
        "Lightricks/LTX-Video",
        _index("LTXPipeline", "LTXVideoTransformer3DModel", "AutoencoderKLLTXVideo", _EULER, _T5),
        _LTX_SCHEDULER,
        _size(28, 32, 64, in_channels=128, out_channels=128, patch_size=1), (8, 32), tiny.ltx, "--frames 9",
    ),
    "ltx2": _ltx2("Lightricks/LTX-2", {}),
    "ltx2.3": _ltx2(
        "diffusers/LTX-2.3-Diffusers",
        {"cross_attn_mod": True, "perturbed_attn": True}, processor=["transformers", "Gemma3Processor"],
    ),
    "kandinsky5": Published(
        "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers",
        _index(
            "Kandinsky5T2VPipeline", "Kandinsky5Transformer3DModel", "AutoencoderKLHunyuanVideo", _EULER,
            {**_LLAMA, "text_encoder": "Qwen2_5_VLForConditionalGeneration", "tokenizer": "Qwen2VLProcessor"},
        ),
        {"shift": 5.0}, {"num_visual_blocks": 32, "model_dim": 1792, "ff_dim": 7168, "axes_dims": (16, 24, 24)}, (4, 8),
        _kandinsky5,
    ),
    "minimax-h3": Published(
        "MiniMaxAI/MiniMax-H3", _modular("MiniMaxAI/MiniMax-H3", _H3), {"shift": 12.0},
        _size(50, 56, hidden_size=5376, ffn_dim=14336, in_channels=24), (4, 16),
        _minimax_h3, "--frames 124 --steps 3",
    ),
}  # fmt: skip


def write_stand_in(published, folder, pipe=None, shard_size="20KB"):
    """Write the folder, with the models of `pipe` or else tiny ones."""
    pipe = pipe or tiny.seeded(published.stand_in)()
    write_json(folder / "model_index.json", {"_diffusers_version": "0.33.0.dev0", **published.index})
    if "_blocks_class_name" in published.index:
        write_json(folder / "modular_model_index.json", published.index)
    scheduler = {"_class_name": published.index["scheduler"][1], **published.scheduler}
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    for name, entry in published.index.items():
        if not isinstance(entry, list) or entry == _ABSENT or name == "scheduler":
            continue
        if name == "audio_scheduler":
            write_json(folder / name / "scheduler_config.json", {**scheduler, "shift": 3.0})
        elif name.startswith(("tokenizer", "processor")):
            (folder / name).mkdir()
            write_json(folder / name / "tokenizer_config.json", _TOKENIZERS[entry[1]](folder / name))
        elif isinstance(part := getattr(pipe, name), torch.nn.Module):
            part.save_pretrained(folder / name, max_shard_size=shard_size)
            if name in published.bf16_variant:
                part.to(torch.bfloat16).save_pretrained(folder / name, max_shard_size=shard_size, variant="bf16")
        else:
            part.save_pretrained(folder / name)
            edit_json(folder / name / "preprocessor_config.json", image_processor_type=entry[1])
    if "T5" in published.index["text_encoder"][1]:
        _keep_one_embedding(folder / "text_encoder")
    if isinstance(pipe.vae, diffusers.AutoencoderKLWan) and pipe.vae.config.z_dim == 16:
        edit_json(folder / "vae" / "config.json", scale_factor_spatial=..., scale_factor_temporal=...)
    return folder


def cache_stand_in(published, cache, *pipe, **options):
    return write_stand_in(published, hub_folder(cache, published.repository), *pipe, **options)


def hub_folder(cache, repository):
    """Make the folder in which the Hub's client keeps a repository's files."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    return root / "snapshots" / commit


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    """Change entries of a file if it exists. `...` removes one."""
    if path.exists():
        write_json(
            path, {key: value for key, value in (json.loads(path.read_bytes()) | changes).items() if value != ...}
        )


def _keep_one_embedding(folder):
    """These encoders store `shared.weight` alone, though their configs say that nothing is tied."""
    edit_json(folder / "config.json", tie_word_embeddings=False)
    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    for path, tensors in shards.items():
        if tensors.pop("encoder.embed_tokens.weight", None) is not None:
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    names = {name: path.name for path, tensors in shards.items() for name in tensors}
    edit_json(folder / "model.safetensors.index.json", weight_map=names)


def _sentencepiece(folder, **ids):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([WORDS] * 9), model_writer=model, vocab_size=60, hard_vocab_limit=False,
        minloglevel=2, pad_id=0, eos_id=1, **ids,
    )  # fmt: skip
    Path(folder, "spiece.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


_T5_CONFIG = {"tokenizer_class": "T5Tokenizer", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


def _t5(folder):
    """Mochi, CogVideoX and LTX-Video have `spiece.model` and no `tokenizer.json`."""
    _sentencepiece(folder, unk_id=2, bos_id=-1)
    return {**_T5_CONFIG, "extra_ids": 100, "legacy": True, "add_prefix_space": True, "model_max_length": 256}


def _umt5(folder):
    """Wan has both files. Its unknown token is 3, where T5's is 2."""
    pieces = _sentencepiece(folder, bos_id=2, unk_id=3)
    core = tokenizers.Tokenizer(
        models.Unigram([(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(len(pieces))], 3)
    )
    core.normalizer = normalizers.Sequence([normalizers.Replace(Regex(" {2,}"), " ")])
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    core.add_special_tokens(["<pad>", "</s>", "<s>", "<unk>", "<extra_id_0>"])
    core.save(str(folder / "tokenizer.json"))
    return {**_T5_CONFIG, "bos_token": "<s>", "extra_ids": 1, "additional_special_tokens": ["<extra_id_0>"]}


def _byte_level(special):
    """A vocabulary of every byte that text can hold, and of one word with its space. It fits the tiny encoders."""
    bytes_of_text = {c for text in (*map(chr, range(1, 0x250)), "一只猫🐈ᚠ") for c in _spelt(text)}
    vocabulary = [*special, *sorted(bytes_of_text), "Ġa"]
    core = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [("Ġ", "a")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    return core


def _spelt(text):
    return "".join(piece for piece, _ in pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text))


def _llama3(folder):
    """HunyuanVideo names Llama 2's class for Llama 3's byte-level vocabulary."""
    start, end = "<|begin_of_text|>", "<|end_of_text|>"
    core = _byte_level(
        ["<pad>", start, "<image>", "<|end_header_id|>", "<|start_header_id|>", "<|eot_id|>", end, "<unk>"]
    )
    core.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, 1)])
    core.save(str(folder / "tokenizer.json"))
    return {
        "tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True, "add_eos_token": False,
        "add_prefix_space": None, "padding_side": "right",
        "bos_token": start, "eos_token": end, "pad_token": "<pad>", "unk_token": "<unk>",
    }  # fmt: skip


_QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def _clip(folder):
    letters = "abcdefghijklmnopqrstuvwxyzĠ"
    vocabulary = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "fo"]
    write_json(folder / "vocab.json", {token: i for i, token in enumerate(vocabulary)})
    (folder / "merges.txt").write_text("#version: 0.2\nf o\n")
    return {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": "<|endoftext|>"}


def _qwen(folder, core=None):
    core = core or _byte_level(_QWEN_SPECIAL)
    core.save(str(folder / "tokenizer.json"))
    core.model.save(str(folder))
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[-99:] }}<|im_end|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    return {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "padding_side": "right", "unk_token": None}


def _qwen_processor(folder, patch_size, core=None):
    pictures = {"patch_size": patch_size, "temporal_patch_size": 2, "merge_size": 2}
    pictures |= {"size": {"shortest_edge": 32**2, "longest_edge": 64**2}}
    write_json(folder / "preprocessor_config.json", {**pictures, "image_processor_type": "Qwen2VLImageProcessorFast"})
    write_json(folder / "video_preprocessor_config.json", {**pictures, "video_processor_type": "Qwen2VLVideoProcessor"})
    return _qwen(folder, core)


def _qwen2_processor(folder):
    """Kandinsky has it in place of a tokenizer. Spelt in bytes, its template would leave no room for a prompt."""
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_TRAINED_WORDS, special_tokens=_QWEN_SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )  # fmt: skip
    parts = dict.fromkeys(inspect.signature(diffusers.Kandinsky5T2VPipeline).parameters)
    core.train_from_iterator([diffusers.Kandinsky5T2VPipeline(**parts).prompt_template], trainer)
    return _qwen_processor(folder, 14, core)


def _gemma(folder):
    letters = sorted(set(WORDS + ",") - {" "})
    vocabulary = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *letters, "▁f"]
    model = models.BPE({token: i for i, token in enumerate(vocabulary)}, [("▁", "f")], unk_token="<unk>", fuse_unk=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = normalizers.Replace(" ", "▁")
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    core.add_special_tokens(vocabulary[:5])
    core.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "padding_side": "left"}


_TOKENIZERS = {
    "GemmaTokenizerFast": _gemma,
    "Gemma3Processor": _gemma,
    "Qwen2VLProcessor": _qwen2_processor,
    "Qwen3VLProcessor": lambda folder: _qwen_processor(folder, 16),
    "T5Tokenizer": _t5,
    "T5TokenizerFast": _umt5,
    "LlamaTokenizerFast": _llama3,
    "CLIPTokenizer": _clip,
    "Qwen2TokenizerFast": _qwen,
    "ByT5Tokenizer": lambda folder: {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0},
}
