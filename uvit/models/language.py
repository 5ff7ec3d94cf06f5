"""A character-level language model made of the same layers, attending only backwards."""

import torch
from timm.models import checkpoint
from torch import Tensor, nn

from uvit.system.errors import UvitError, require


class LanguageModel(nn.Module):
    """Maps (B, T) characters to (B, T, characters) logits. As in GPT-2, the head shares the embedding's weights."""

    def __init__(self, blocks: nn.Module, embed_dim: int, context: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.embed_dim = embed_dim
        self.context = context
        self.grad_checkpointing = False
        self.embedding = nn.Parameter(0.02 * torch.randn(num_classes, embed_dim))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, context, embed_dim))
        self.pos_drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks.children())
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6)

    def forward(self, characters: Tensor) -> Tensor:
        x = nn.functional.embedding(characters, self.embedding) + self.pos_embed[:, : characters.shape[1]]
        x = self.pos_drop(x)
        for block in self.blocks:
            x = checkpoint(block, x, is_causal=True) if self.grad_checkpointing else block(x, is_causal=True)
        return self.norm(x) @ self.embedding.T

    @torch.no_grad()
    def require_causal(self) -> None:
        """A block that ignored `is_causal` would read the answer, and win."""
        text = torch.zeros(2, self.context, dtype=torch.long, device=self.embedding.device)
        text[1, 1:] = 1
        try:
            first, second = self.eval()(text)[:, 0]
        except TypeError as error:
            raise UvitError(f"On text, a block's forward must take is_causal=True ({error})") from error
        require(torch.allclose(first, second, atol=1e-5), "This block lets a position see later ones despite is_causal")

    @torch.no_grad()
    def sample(self, start: list[int], length: int, temperature: float = 0.8) -> list[int]:
        text = list(start)
        generator = torch.Generator().manual_seed(0)
        for _ in range(length):
            logits = self.eval()(torch.tensor([text[-self.context :]], device=self.embedding.device))[0, -1].cpu()
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
        return text
