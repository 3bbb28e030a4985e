"""Whole models whose work follows their data."""

import pytest
import torch
from torch import nn

import fxkiln

hf = pytest.importorskip("transformers")


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"])
        config = hf.DetrConfig(
            backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32,
            decoder_ffn_dim=32, num_queries=12, num_labels=3, init_std=0.3,
        )  # fmt: skip
        self.detr = hf.DetrForObjectDetection(config)

    def forward(self, image, threshold):
        found = self.detr(image)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        kept = scores > threshold
        return scores[kept], labels[kept], found.pred_boxes[0][kept]


@pytest.mark.slow
def test_detr_with_its_threshold(assert_close):
    torch.manual_seed(0)
    model, image = Detector().eval().requires_grad_(False), torch.randn(1, 3, 32, 32)
    run = fxkiln.compile(model, (image, torch.tensor(0.5)))
    scores = model(image, 0.0)[0].sort().values
    for threshold, count in ((torch.tensor(0.0), 12), (scores[6:8].mean(), 5), (torch.tensor(1.0), 0)):
        got = run(image, threshold)
        assert len(got[0]) == count
        assert_close(got, model(image, threshold), 1e-3)


@pytest.mark.slow
def test_a_cache_of_recurrent_states_is_returned(assert_close):
    config = hf.MambaConfig(vocab_size=9, hidden_size=8, state_size=4, num_hidden_layers=1)
    model, ids = hf.MambaModel(config).eval().requires_grad_(False), torch.tensor([[1, 5, 2]])
    got, want = fxkiln.compile(model, (ids,))(ids), model(ids)
    (layer,) = want.cache_params.layers
    assert_close(got.last_hidden_state, want.last_hidden_state)
    assert_close(got.cache_params[:2], (layer.conv_states[0], layer.recurrent_states[0]))
