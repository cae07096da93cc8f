"""The models by name."""

LANGUAGE = ["llama1b-q4km", "llama1b-q8", "llama1b-f16", "qwen06b-q8", "llama8b-q4km"]
CONTEXT, DEPTHS, PROMPT = 4096, (64, 4000), 512

# timm's name, and the batch.
IMAGES = {
    "resnet50-1": ("resnet50", 1),
    "resnet50-32": ("resnet50", 32),
    "efficientnet-1": ("efficientnet_b0", 1),
    "convnext-32": ("convnext_tiny", 32),
    "vit-32": ("vit_base_patch16_224", 32),
}

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
WHISPER = {"d_model": 768, "encoder_layers": 12, "encoder_ffn_dim": 3072, "decoder_layers": 1}
WHISPER |= {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
# The kind, the input's shape, and what differs from transformers' defaults.
ENCODERS = {
    "bert-8": ("bert", [8, 384], {}),
    "whisper-1": ("whisper", [1, 80, 3000], WHISPER),
    "minilm-1": ("bert", [1, 128], MINILM),
}

ON_A_GPU = [*LANGUAGE, *IMAGES, *ENCODERS]
ON_A_CPU = ["small-q8", "small-q4km", "resnet50-1", "minilm-1"]


def is_gguf(name: str) -> bool:
    return name.partition("-")[2] in ("f16", "q8", "q4km")
