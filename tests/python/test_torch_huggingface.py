"""Hugging Face's Trainer reaches the same weights with our optimizer as with DDP and AdamW."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import transformers
from ranks import on_ranks, own_rank, rank_count
from small_model import assert_same_weights

import stepcast
import torch
from stepcast.torch import DistributedFusedAdam
from stepcast.torch.huggingface import Trainer

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch" / "finetune.py"


def small_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=32, intermediate_size=60, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def act_as_launched():
    if rank_count() > 1:
        ranks = {"RANK": own_rank(), "LOCAL_RANK": own_rank(), "WORLD_SIZE": rank_count(), "MASTER_ADDR": "127.0.0.1"}
        os.environ.update({key: str(value) for key, value in ranks.items()})


def trained(make, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.3,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
    )
    samples = torch.randint(300, (64, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
    trainer = make(small_model(), arguments, train_dataset=rows, **options)
    trainer.train(resume)
    return trainer.model


def compare_trainers(folder):
    act_as_launched()
    expected = trained(transformers.Trainer, folder / "plain")
    assert_same_weights(trained(Trainer, folder / "ours"), expected)
    if rank_count() == 1:
        ours = {"optimizer_cls_and_kwargs": (DistributedFusedAdam, {"lr": 0.01, "eps": 1e-3})}
        assert_same_weights(trained(transformers.Trainer, folder / "one line", **ours), expected)
        for make, saved in ((Trainer, "plain"), (transformers.Trainer, "ours")):
            assert_same_weights(trained(make, folder / "resumed", str(folder / saved / "checkpoint-3")), expected)
    else:
        state = torch.load(folder / "ours" / "checkpoint-6" / "optimizer.pt")["state"]
        torch.testing.assert_close(state, torch.load(folder / "plain" / "checkpoint-6" / "optimizer.pt")["state"])
    with pytest.raises(stepcast.InputError, match="only an optimizer of stepcast"):
        trained(Trainer, folder / "alone", optimizer_cls_and_kwargs=(torch.optim.AdamW, {}))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_trains_saves_and_resumes(ranks, tmp_path):
    on_ranks(ranks, compare_trainers, tmp_path)


def run_example(folder, flags):
    sys.argv = [str(EXAMPLE), "--model", str(folder), "--steps", "12", "--tokens", "32", *flags]
    with open(folder / "output", "w") as sys.stdout:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    sys.stdout = sys.__stdout__


@pytest.mark.parametrize("flags", [[], ["--trainer"]])
def test_the_example_s_two_losses_agree(flags, tmp_path):
    import tokenizers

    small_model().save_pretrained(tmp_path)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    on_ranks(1, run_example, tmp_path, flags)
    *_, last_step, difference = (tmp_path / "output").read_text().splitlines()
    assert last_step.split()[0] == "12"
    assert float(difference.split()[-1]) < 1e-4
