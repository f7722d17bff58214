"""The lowest estimated peak of a Llama 3 8B shape on fake CUDA tensors, in bfloat16."""

import argparse

import torch_knapsack


torch_knapsack.activate()

from . import fake_cuda  # noqa: E402


# isort: split

import torch  # noqa: E402

from .compiling import lowest_limit  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_768)
    length = parser.parse_args().tokens
    torch.set_default_dtype(torch.bfloat16)
    torch.nn.functional.scaled_dot_product_attention = fake_cuda.attention("flash")
    with fake_cuda.fake_cuda():
        model = LanguageModel(32, 4096, 128_256, heads=32, kv_heads=8)
        tokens = torch.zeros(1, length, dtype=torch.long)
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    print(f"Gradients: {gradients / 2**30:.1f} GiB")
    for slicing in (False, True):
        with torch._functorch.config.patch(activation_memory_slicing=slicing):
            forward = torch.compile(model, backend="aot_eager")
            lowest = lowest_limit(lambda forward=forward: forward(tokens))  # type: ignore[misc]
        print(f"Slicing {'on' if slicing else 'off'}: {lowest / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
