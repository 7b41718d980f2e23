"""The layers that torch's own counter gets wrong, against counts by hand."""

import torch
from torch import nn

from steplab.train.flops import count_flops


def training_flops(forward):
    return count_flops(lambda: forward().sum().backward())


def test_a_grouped_convolution():
    layer, images = nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.randn(2, 8, 5, 5)
    forward = 2 * (2 * 8 * 25) * 9
    assert training_flops(lambda: layer(images)) == 2 * forward
    assert training_flops(lambda: layer(images.requires_grad_())) == 3 * forward


def test_fused_attention_counts_as_the_products_that_it_stands_for():
    q, k, v = (torch.randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
    by_hand = training_flops(lambda: (q @ k.mT).softmax(-1) @ v)
    assert by_hand == 3 * 2 * (2 * 2 * 4 * 16 * 16 * 8)
    assert training_flops(lambda: nn.functional.scaled_dot_product_attention(q, k, v)) == by_hand


def test_a_recurrent_layer():
    layer, steps = nn.LSTM(8, 16), torch.randn(5, 2, 8, requires_grad=True)
    assert training_flops(lambda: layer(steps)[0]) == 3 * 2 * 10 * (4 * 16 * (8 + 16))
