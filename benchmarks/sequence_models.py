"""Encoder-decoder and speech models at their published sizes, for ``capture``.

Layer drop and SpecAugment are off, since they branch on random numbers.
"""

from typing import Any

import torch
import transformers
from torch import nn, Tensor

from .models import Output, Workload


def _tokens(config: Any, batch: int, length: int) -> Tensor:
    return torch.randint(config.vocab_size, (batch, length))


def _seq2seq(model: Any, target: int, **source: Tensor) -> Workload:
    """``source`` is the encoder's input, and ``target`` the length of the labels."""
    model.config.use_cache = False
    labels = _tokens(model.config, len(*source.values()), target)
    return model, {**source, "decoder_input_ids": labels.clone(), "labels": labels}


def _text_to_text(model: Any, batch: int, source: int, target: int) -> Workload:
    return _seq2seq(model, target, input_ids=_tokens(model.config, batch, source))


class _SpeechEncoder(nn.Module):
    def __init__(self, name: str, **sizes: Any) -> None:
        super().__init__()
        config = getattr(transformers, f"{name}Config")(
            layerdrop=0.0, apply_spec_augment=False, **sizes
        )
        self.encoder = getattr(transformers, f"{name}Model")(config)
        # Otherwise it sets ``requires_grad`` on the audio, which breaks the graph.
        self.encoder.feature_extractor._requires_grad = False

    def forward(self, audio: Tensor) -> Output:
        return Output(self.encoder(audio).last_hidden_state.square().mean())


def _stacks(layers: int, heads: int, width: int) -> dict[str, Any]:
    """An encoder and a decoder of the same shape, under BART's names."""
    each = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sides = ("encoder", "decoder")
    return {"d_model": width} | {f"{s}_{k}": n for s in sides for k, n in each.items()}


def t5_small() -> Workload:
    model = transformers.T5ForConditionalGeneration(transformers.T5Config())
    return _text_to_text(model, 32, 512, 114)


def bart_base() -> Workload:
    config = transformers.BartConfig(**_stacks(6, 12, 768))
    model = transformers.BartForConditionalGeneration(config)
    return _text_to_text(model, 8, 1024, 142)


def whisper_tiny() -> Workload:
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    return _seq2seq(model, 96, input_features=torch.randn(16, 80, 3000))


def wav2vec2_base() -> Workload:
    return _SpeechEncoder("Wav2Vec2"), {"audio": torch.randn(8, 160_000)}


def mt5_small() -> Workload:
    model = transformers.MT5ForConditionalGeneration(transformers.MT5Config())
    return _text_to_text(model, 16, 384, 84)


def marian() -> Workload:
    config = transformers.MarianConfig(**_stacks(6, 8, 512))
    return _text_to_text(transformers.MarianMTModel(config), 64, 72, 80)


def pegasus() -> Workload:
    model = transformers.PegasusForConditionalGeneration(transformers.PegasusConfig())
    return _text_to_text(model, 8, 512, 56)


def m2m_100() -> Workload:
    config = transformers.M2M100Config(encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    model = transformers.M2M100ForConditionalGeneration(config)
    return _text_to_text(model, 32, 100, 110)


def blenderbot_small() -> Workload:
    config = transformers.BlenderbotSmallConfig()
    model = transformers.BlenderbotSmallForConditionalGeneration(config)
    return _text_to_text(model, 48, 128, 40)


def speech_to_text() -> Workload:
    config = transformers.Speech2TextConfig()
    model = transformers.Speech2TextForConditionalGeneration(config)
    return _seq2seq(model, 60, input_features=torch.randn(32, 1200, 80))


def whisper_small() -> Workload:
    config = transformers.WhisperConfig(**_stacks(12, 12, 768))
    model = transformers.WhisperForConditionalGeneration(config)
    return _seq2seq(model, 160, input_features=torch.randn(8, 80, 3000))


def moonshine_tiny() -> Workload:
    config = transformers.MoonshineConfig()
    model = transformers.MoonshineForConditionalGeneration(config)
    return _seq2seq(model, 48, input_values=torch.randn(32, 192_000))


def wavlm_base() -> Workload:
    return _SpeechEncoder("WavLM"), {"audio": torch.randn(12, 96_000)}


def conformer() -> Workload:
    model = _SpeechEncoder("Wav2Vec2Conformer", num_hidden_layers=6)
    return model, {"audio": torch.randn(8, 128_000)}
