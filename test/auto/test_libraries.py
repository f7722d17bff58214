"""Scripts that use other libraries. ``make test`` installs those."""

import importlib.util

import pytest
import torch
from driving import lines_if_all_is_the_same, train
from loops import complaints, MIB

from benchmarks import tutorials
from benchmarks.steps import TUTORIALS


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("causal_trainer", marks=needs("transformers", "accelerate")),
        pytest.param(
            "causal_trainer_checkpointing",
            marks=needs("accelerate"),
        ),
        pytest.param("sft", marks=needs("trl", "peft")),
        pytest.param("dpo", marks=needs("trl", "peft")),
        pytest.param("diffusion", marks=needs("lightning", "diffusers")),
    ],
)
def test_a_tutorial_trains_below_the_peak_of_checkpointing(device, name):
    tutorials.LAYERS, is_rival = 3, iter([True, False])

    def script():
        options = tutorials.Options(device.name, 4, checkpoints=next(is_rival))
        return torch.tensor(getattr(tutorials, name)(options))

    def limit():
        return int(TUTORIALS[name] * device.take_peak())

    _, messages = lines_if_all_is_the_same(script, limit, device)
    assert complaints(messages) == []


def gpt2(transformers):
    settings = transformers.GPT2Config(n_layer=3, n_embd=32, n_head=2, vocab_size=2048)
    settings.bos_token_id = settings.eos_token_id = 0
    return transformers.GPT2LMHeadModel(settings)


def llama(transformers):
    shape = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(num_hidden_layers=3, vocab_size=2048, **shape)
    return transformers.LlamaForCausalLM(settings)


@needs("transformers")
@pytest.mark.parametrize("build", [gpt2, llama])
def test_a_model_with_its_defaults_trains_and_generates(device, build):
    """Its cache of keys and values is on, and eager mode's logits alone take 4 MiB."""
    import transformers

    def script():
        model = build(transformers).to(device.name)
        assert model.config.use_cache
        ids = torch.randint(2048, (4, 128)).to(device.name)
        trained = train(model, lambda _: model(input_ids=ids, labels=ids).loss, 4)
        text = model.eval().generate(ids[:1, :8], max_new_tokens=6, do_sample=True)
        return trained, text.tolist()

    lines, messages = lines_if_all_is_the_same(script, 6 * MIB, device)
    assert lines == [] and complaints(messages) == []
