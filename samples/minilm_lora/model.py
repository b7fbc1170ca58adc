"""MiniLM with low-rank adapters (LoRA; Hu et al., 2021) on its attention, and a new head."""

from torch import nn
from transformers import AutoModel


class LoRA(nn.Module):
    """A frozen linear layer, plus a trained product of two thin ones that starts at zero."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Classifier(nn.Module):
    def __init__(self, pretrained, classes, rank):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(pretrained, add_pooling_layer=False).requires_grad_(False)
        for layer in self.encoder.encoder.layer if rank else ():
            attention = layer.attention.self
            attention.query, attention.value = LoRA(attention.query, rank), LoRA(attention.value, rank)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(2)
        return self.head((states * mask).sum(1) / mask.sum(1).clamp(min=1))
