"""Small models with their losses and batches, and the comparison of a step with eager."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass
class Case:
    model: nn.Module
    loss_fn: Callable
    batch: Callable  # From a batch size.


def bert(dropout=0.0, layers=2):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=16,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.2,
        num_labels=3,
    )

    def batch(size):
        mask = (torch.arange(12) < torch.randint(6, 13, (size, 1))).long()
        return torch.randint(1, 50, (size, 12)) * mask, mask, torch.randint(3, (size,))

    def loss_fn(model, tokens, mask, labels):
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    return Case(BertForSequenceClassification(config), loss_fn, batch)


def gpt2(layers=2):
    """Its embedding is tied to its output layer."""
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    sizes = dict(vocab_size=50, n_embd=32, n_layer=layers, n_head=2, n_positions=16)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, initializer_range=0.1)
    return Case(
        GPT2LMHeadModel(config),
        lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
        lambda size: (torch.randint(50, (size, 12)),),
    )


def classify(model, x, labels):
    return F.cross_entropy(model(x), labels)


def convnet():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    )
    return Case(model, classify, lambda size: (torch.randn(size, 3, 12, 12), torch.randint(5, (size,))))


def mlp(*middle):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), *middle, nn.Linear(16, 3))
    return Case(model, classify, lambda size: (torch.randn(size, 6), torch.randint(3, (size,))))


MODELS = {"bert": bert, "gpt2": gpt2, "convnet": convnet}
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.02),
    "momentum": lambda params: torch.optim.SGD(params, 0.01, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9, nesterov=True),
    "adam": lambda params: torch.optim.Adam(params, lr=1e-3, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, lr=1e-3, weight_decay=0.1),
}


class Eager:
    """The ordinary loop on a copy of the model, which marks where Adam has divided by rounding noise."""

    def __init__(self, case, make_optimizer, clip=lambda parameters: None):
        self.model, self.loss_fn, self.clip = copy.deepcopy(case.model), case.loss_fn, clip
        self.optimizer = make_optimizer(self.model)
        self.start = copy.deepcopy(self.model.state_dict())
        self.noisy = {}

    def __call__(self, *batch):
        loss = self.loss_fn(self.model, *batch)
        loss.backward()
        self.update()
        return loss.detach()

    def update(self):
        self.clip(self.model.parameters())
        self.optimizer.step()
        self.optimizer.zero_grad()
        sizes = {
            name: (state["exp_avg_sq"] / (1 - 0.999 ** state["step"])).sqrt()
            for name, parameter in self.model.named_parameters()
            if "exp_avg_sq" in (state := self.optimizer.state.get(parameter, {}))
        }
        noise = 1e-6 * max((size.max() for size in sizes.values()), default=0)
        for name, size in sizes.items():
            # Where a whole gradient is noise, some of it cancels to zero by chance.
            is_noise = ((size > 0) & (size < noise)) | (0 < size.max() < noise)
            self.noisy[name] = self.noisy.get(name, False) | is_noise

    def assert_same_updates(self, state, tol=1e-3):
        """Compares new minus old: a step that does nothing would pass on the parameters themselves.

        Adam turns a gradient that is only rounding noise, as a key bias has, into a full-size update.
        """
        want = self.model.state_dict()
        assert state.keys() == want.keys()
        parameters = dict(self.model.named_parameters())
        largest = max((want[name] - self.start[name]).abs().max() for name in parameters)
        assert largest > 0
        assert sum(mask.sum() for mask in self.noisy.values()) < 0.02 * sum(map(torch.numel, want.values()))
        for name, value in want.items():
            if not value.is_floating_point():
                assert torch.equal(state[name], value), name
                continue
            error = (state[name] - value).abs()
            if name in self.noisy:
                error = error * ~self.noisy[name]
            scale = max((value - self.start[name]).abs().max(), 1e-3 * largest)
            ulp = torch.finfo(value.dtype).eps * value.abs().max()
            assert error.max() <= tol * scale + ulp, f"{name}: off by {error.max() / scale:.2g} of its update"
