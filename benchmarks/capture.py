"""Capture the partitioner's knapsack from a model, on fake tensors, into graphs/.

To capture a model of your own, use ``torch-knapsack explain --plan-only``: its report
holds the same instance.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
import transformers  # noqa: E402
from torch._functorch._activation_checkpointing.peak.decision import decide_by_budget  # noqa: E402
from torch._functorch._activation_checkpointing.report.graph_report import (  # noqa: E402
    knapsack_fields,
)

from . import models, sequence_models  # noqa: E402
from .fake_compile import at_the_partitioner  # noqa: E402
from .instances import GRAPHS  # noqa: E402


MODELS: dict[str, tuple[str, Callable[[], models.Workload]]] = {
    "efficientnet_b3": ("EfficientNet-B3, batch 32, 300x300", models.efficientnet),
    "mixture_of_experts": (
        "8 layers of 16 experts with uneven loads, width 1024, 8192 tokens",
        models.mixture_of_experts,
    ),
    "swin_tiny": ("Swin-T, batch 64, 224x224", models.swin),
    "unet": (
        "U-Net of widths 48 to 720, batch 8, 320x320",
        lambda: models.unet((48, 112, 208, 400, 720), 8, 320),
    ),
    "t5_small": ("T5-small, batch 32, 512 to 114 tokens", sequence_models.t5_small),
    "bart_base": ("BART-base, batch 8, 1024 to 142 tokens", sequence_models.bart_base),
    "whisper_tiny": (
        "Whisper tiny, batch 16, 30 s to 96 tokens",
        sequence_models.whisper_tiny,
    ),
    "wav2vec2_base": ("wav2vec 2.0 base, batch 8, 10 s", sequence_models.wav2vec2_base),
    "mt5_small": ("mT5-small, batch 16, 384 to 84 tokens", sequence_models.mt5_small),
    "marian": ("Marian, batch 64, 72 to 80 tokens", sequence_models.marian),
    # The solver is not tuned on these. Keep it so: they show how well tuning carries.
    "held_out/pegasus": ("Pegasus, batch 8, 512 to 56 tokens", sequence_models.pegasus),
    "held_out/m2m_100": (
        "M2M-100 418M, batch 32, 100 to 110 tokens",
        sequence_models.m2m_100,
    ),
    "held_out/blenderbot_small": (
        "BlenderBot small, batch 48, 128 to 40 tokens",
        sequence_models.blenderbot_small,
    ),
    "held_out/speech_to_text": (
        "Speech2Text small, batch 32, 12 s to 60 tokens",
        sequence_models.speech_to_text,
    ),
    "held_out/whisper_small": (
        "Whisper small, batch 8, 30 s to 160 tokens",
        sequence_models.whisper_small,
    ),
    "held_out/moonshine_tiny": (
        "Moonshine tiny, batch 32, 12 s to 48 tokens",
        sequence_models.moonshine_tiny,
    ),
    "held_out/wavlm_base": ("WavLM base, batch 12, 6 s", sequence_models.wavlm_base),
    "held_out/conformer": (
        "wav2vec 2.0 Conformer of 6 layers, batch 8, 8 s",
        sequence_models.conformer,
    ),
}


def capture(name: str, folder: Path) -> None:
    description, build = MODELS[name]

    def visit(joint: Any) -> None:
        fields = knapsack_fields(decide_by_budget(joint, 0.05).knapsack)  # type: ignore[arg-type]
        origin = (
            f"{description}, float32, transformers {transformers.__version__} with "
            f"fake CPU tensors, backend inductor, torch {torch.__version__}, flops "
            "estimator."
        )
        del fields["max_memory"]
        file = folder / f"{name}.json"
        instance = {**fields, "name": file.stem, "origin": origin}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(instance) + "\n")
        kinds = len(set(zip(instance["bytes"], instance["runtime"])))
        print(f"{name}: {len(instance['bytes'])} items of {kinds} kinds")

    at_the_partitioner(build, visit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--out", type=Path, default=GRAPHS)
    args = parser.parse_args()
    for name in args.models:
        capture(name, args.out)


if __name__ == "__main__":
    main()
