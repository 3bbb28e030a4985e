"""Products whose rows fall into groups that are read at run time."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxkiln

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.integrations.moe")
# PyTorch's own exports only in bf16.
grouped = torch.ops.transformers.grouped_mm_fallback


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(5, 40, 24)), nn.Parameter(torch.randn(5, 40, 12))

    def forward(self, x, ends):
        return grouped(grouped(x, self.up.mT, ends).relu(), self.down, ends).t()


def routed(*counts, spare=0):
    return torch.randn(sum(counts) + spare, 24), torch.tensor(counts).cumsum(0).int()


def test_groups_of_any_size(each_target, matches_eager):
    others = [routed(0, 0, 1, 0, 0), routed(300, 0, 0, 1, 33), routed(0, 0, 0, 0, 0, spare=3)]
    others += [routed(32, 32, 64, 0, 16, spare=5)]
    sizes = ({0: Dim("rows")}, None)
    run = matches_eager(
        Experts(), *routed(7, 0, 40, 1, 20), also=others, dynamic_shapes=sizes, target=each_target
    )
    assert max(d.flops for d in run.report.dispatches) == 2 * 68 * 24 * 40
    for ends in ([5, 3, 9, 9, 9], [1, 2, 3, 4, 900], [-70, 2, 3, 4, 5]):
        with pytest.raises(fxkiln.CallError, match="offsets of a grouped product must ascend"):
            run(torch.randn(9, 24), torch.tensor(ends).int())


@pytest.mark.slow
def test_forms(each_target, matches_eager):
    def forms(x, matrices, ends):
        single = torch._grouped_mm(x[:1], matrices, (ends > 20).int())
        columns = torch._grouped_mm(matrices.mT, x.t(), ends)
        return (
            single,
            columns,
            torch._grouped_mm(x, matrices, ends).t() * 2,
            torch._grouped_mm(matrices, matrices.mT),
        )

    x, ends = routed(9, 0, 70, 1)
    matches_eager(forms, x.bfloat16(), torch.randn(4, 24, 16).bfloat16(), ends, target=each_target)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe"])
def test_mixture_of_experts(family, assert_close):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, num_local_experts=4, num_experts=4, num_experts_per_tok=2, use_cache=False,
        moe_intermediate_size=16, shared_expert_intermediate_size=16,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    run = fxkiln.compile(model, (torch.randint(99, (1, 9)),), dynamic_shapes=({1: Dim("length")},))
    for length in (9, 30):
        ids = torch.randint(99, (1, length))
        assert_close(run(ids).logits, model(ids).logits.detach())
