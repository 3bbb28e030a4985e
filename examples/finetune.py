"""Fine-tunes all-MiniLM-L6-v2, with dropout, to tell which of two named things a sentence prefers.

    python examples/finetune.py [--eager] [--target vulkan] [--checkpoint run.irpa]

The answer hangs on word order and negation, so the pretrained model must really change to learn it.
Needs `transformers` and `tqdm`.
"""

import argparse
import itertools
import random
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import fxkiln

FOODS = "soup pizza rice cheese salad pasta bread curry noodles cake steak pancakes".split()  # noqa: SIM905
SPORTS = "tennis golf rugby hockey boxing cricket rowing skiing cycling chess judo football".split()  # noqa: SIM905
PEOPLE = ["Ann", "Omar", "my sister", "the teacher", "our neighbour", "Li"]
# Each prefers a to b.
PATTERNS = [
    "{who} likes {a} more than {b}",
    "{who} likes {b} less than {a}",
    "{who} chose {a} over {b}",
    "{who} gave up {b} for {a}",
    "{who} loves {a} but not {b}",
    "{who} hates {b} but not {a}",
    "rather than {b}, {who} wants {a}",
    "{a} is better than {b}, says {who}",
    "{b} is worse than {a}, says {who}",
]
BATCH_SIZE = 16


def sentences(pairs: list[tuple[str, str]], count: int) -> tuple[list[str], torch.Tensor]:
    """Label 1 means that the sport is preferred."""
    texts, labels = [], [random.randrange(2) for _ in range(count)]
    for label in labels:
        pair = random.choice(pairs)
        texts.append(
            random.choice(PATTERNS).format(who=random.choice(PEOPLE), a=pair[label], b=pair[1 - label])
        )
    return texts, torch.tensor(labels)


def loss_fn(model, tokens, mask, labels):
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def eager_step(model, optimizer):
    def step(*batch):
        loss = loss_fn(model, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@torch.no_grad()
def accuracy(model, tokens, mask, labels) -> float:
    guesses = model.eval()(input_ids=tokens, attention_mask=mask).logits.argmax(-1)
    model.train()
    return 100 * (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--sentences", type=int, default=3000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--eager", action="store_true", help="train with PyTorch alone, to compare")
    how.add_argument("--checkpoint", type=Path, help="save here every 50 steps, and resume from here")
    options = parser.parse_args()

    random.seed(options.seed)
    torch.manual_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2).train()

    def dataset(pairs, count):
        texts, labels = sentences(pairs, count)
        encoded = tokenizer(texts, padding=True, return_tensors="pt")
        return encoded["input_ids"], encoded["attention_mask"], labels

    # No pair of things is in both sets.
    pairs = random.sample(list(itertools.product(FOODS, SPORTS)), len(FOODS) * len(SPORTS))
    held_out = dataset(pairs[:40], 500)
    batches = list(
        zip(*(part.split(BATCH_SIZE) for part in dataset(pairs[40:], options.sentences)), strict=True)
    )
    print(f"held-out accuracy before: {accuracy(model, *held_out):.1f}%")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    if options.eager:
        step = eager_step(model, optimizer)
    else:
        print("compiling the step")
        step = fxkiln.compile_step(
            model, loss_fn, optimizer, batches[0], max_grad_norm=1.0, target=options.target
        )
    done = 0
    if options.checkpoint and options.checkpoint.exists():
        scheduler.load_state_dict(step.load_checkpoint(options.checkpoint))
        done = step.batches

    with tqdm(batches[done:], initial=done, total=len(batches), unit="step") as progress:
        for batch in progress:
            loss = step(*batch)
            scheduler.step()
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if options.checkpoint and step.batches % 50 == 0:
                step.save_checkpoint(options.checkpoint, extra=scheduler.state_dict())
    print(f"held-out accuracy after: {accuracy(model, *held_out):.1f}%")


if __name__ == "__main__":
    main()
