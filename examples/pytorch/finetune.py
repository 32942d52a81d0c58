"""Fine-tunes a pretrained language model twice, with stepcast's Adam and with DDP and AdamW, and shows both losses.

python finetune.py                            # in a plain loop
torchrun --nproc-per-node 2 finetune.py --trainer   # under Hugging Face's Trainer, on two ranks
"""

import argparse
import os
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch.distributed as dist
import transformers

import torch
from stepcast.torch import DistributedFusedAdam
from stepcast.torch.huggingface import Trainer

LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 1e-4, 0.01, 1.0


def load_model(name: str) -> torch.nn.Module:
    transformers.set_seed(0)  # Both runs then drop out the same units.
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()


def load_samples(options: argparse.Namespace, count: int) -> torch.Tensor:
    """By default from the reference manual that comes with Python."""
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
    if len(tokens) <= options.tokens:
        raise SystemExit(f"the text has {len(tokens)} tokens; give a longer one, or lower --tokens")
    starts = torch.randint(
        len(tokens) - options.tokens, (-(-count // options.epochs),), generator=torch.Generator().manual_seed(0)
    )
    return tokens.unfold(0, options.tokens, 1)[starts.repeat(options.epochs)[:count]]


def plain_loop(options: argparse.Namespace, samples: torch.Tensor, with_stepcast: bool) -> list[float]:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = load_model(options.model).to(options.device)
    make = DistributedFusedAdam if with_stepcast else torch.optim.AdamW
    if ranks > 1 and not with_stepcast:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = make(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
    losses = []
    for step, batch in enumerate(samples.split(options.batch * ranks), 1):
        tokens = batch.chunk(ranks)[rank].to(options.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if isinstance(optimizer, DistributedFusedAdam):
            optimizer.clip_grad_norm(MAX_NORM)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total = loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(total.item() / ranks)
        if rank == 0 and os.isatty(2):
            os.write(2, f"\r{make.__name__}: step {step} of {options.steps}\x1b[K".encode())
    return losses


def under_trainer(options: argparse.Namespace, samples: torch.Tensor, with_stepcast: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=LEARNING_RATE,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_NORM,
            logging_steps=1,
            save_strategy="no",
            use_cpu=options.device == "cpu",
            disable_tqdm=not os.isatty(2),
        )
        make = Trainer if with_stepcast else transformers.Trainer
        rows = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
        trainer = make(load_model(options.model), arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def plot(ours: list[float], theirs: list[float], title: str, path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    steps = range(1, len(ours) + 1)
    axes.plot(steps, theirs, linewidth=4, color="silver", label="torch.optim.AdamW")
    axes.plot(steps, ours, linewidth=1.2, label="stepcast.torch.DistributedFusedAdam")
    axes.set(xlabel="step", ylabel="loss", title=title)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face's hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=5, help="how often each sample is seen")
    parser.add_argument("--batch", type=int, default=2, help="samples on each rank")
    parser.add_argument("--tokens", type=int, default=64, help="in a sample")
    parser.add_argument("--trainer", action="store_true", help="use Hugging Face's Trainer in place of a plain loop")
    parser.add_argument("--plot", type=Path, help="a picture of the two curves; needs matplotlib")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if "RANK" in os.environ:
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")

    samples = load_samples(options, options.steps * options.batch * int(os.environ.get("WORLD_SIZE", "1")))
    run = under_trainer if options.trainer else plain_loop
    ours, theirs = run(options, samples, True), run(options, samples, False)
    if int(os.environ.get("RANK", "0")) == 0:
        print("\nstep  stepcast     AdamW")
        for step, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
            print(f"{step:4}  {our:8.4f}  {their:8.4f}")
        print(f"largest difference: {(torch.tensor(ours) - torch.tensor(theirs)).abs().max():.1e}")
        if options.plot:
            plot(ours, theirs, options.model, options.plot)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
