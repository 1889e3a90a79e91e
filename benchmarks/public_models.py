"""Other people's models, as `modules.py` names them in its specs. They are installed, never copied."""

import torch
from torch import nn


def _torchvision():
    # Its compiled operators, which no classifier needs, may have been built for another PyTorch.
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
            )
    import torchvision

    return torchvision


def vision(name: str, size: int, **settings: object) -> nn.Module:
    """Its batch norms have seen a batch. As built, evaluation mode would let the input fade to nothing."""
    module = _torchvision().models.get_model(name, num_classes=10, **settings)
    momenta = {each: each.momentum for each in module.modules() if isinstance(each, nn.BatchNorm2d)}
    if momenta:
        for norm in momenta:
            norm.momentum = 1.0
        with torch.no_grad():
            module(torch.randn(8 if size < 100 else 2, 3, size, size))
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    return module


def gpt2() -> nn.Module:
    _torchvision()
    from transformers import GPT2Config, GPT2LMHeadModel

    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=500, n_positions=64, n_embd=64, n_layer=2, n_head=4, **ends))


def bert() -> nn.Module:
    _torchvision()
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return BertForSequenceClassification(BertConfig(vocab_size=500, num_labels=10, **sizes))


def published(kind: str, name: str) -> nn.Module:
    _torchvision()
    import transformers

    return getattr(transformers, kind).from_pretrained(name)
